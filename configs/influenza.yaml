# Fits the SIR equations to an outbreak in a boarding school, by least squares. Only I is measured.
name: influenza
data:
  name: 1978_influenza  # The columns day and in_bed, from the British Medical Journal.
model:
  kind: equations
  parameters:
    beta: {start: 1, min: 0}
    gamma: {start: 0.1, min: 0}
  definitions:
    infections: beta * S * I / 763
  t0: 0
  states: {S: 762, I: 1, R: 0}
  derivatives:
    S: -infections
    I: infections - gamma * I
    R: gamma * I
  observe:
    in_bed: I
