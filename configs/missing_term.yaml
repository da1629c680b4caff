# Learns how many prey a predator eats, as a net within known equations, and forecasts 20 years.
# With --set model.kind=trajectory it is a plain neural ODE on the same data.
name: missing_term
data:
  name: 2_species  # The columns year, prey and predators.
model:
  kind: equations
  parameters:
    conversion: {start: 0.3, min: 0}
    death: {start: 0.3, min: 0}
    prey0: 280
    predators0: 25
  definitions:
    eaten: predators * net(prey)
  states: {prey: prey0, predators: predators0}
  derivatives:
    prey: prey * (1 - prey / 400) - eaten
    predators: conversion * eaten - death * predators
  errors: proportional
