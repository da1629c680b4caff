"""What the derivatives of every engine share, and the autograd Function of the fused engine."""
