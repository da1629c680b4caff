"""What every engine shares: the problem, its functions, the solution, tableaus and rules."""
