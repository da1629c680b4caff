# Fits y'' = −ω² y to cos 3t on [0, 20], from ω = 1. Only y is measured.
# As one long solve (--set model.segment=null) it stays in a local minimum.
name: oscillator
data:
  name: cosine
model:
  kind: trajectory
  field: oscillator
  field_options: {omega: 1}
  augment: 1  # The velocity.
  segment: 5
solver:
  rtol: 1e-5
  atol: 1e-6
loss:
  task: mse
  continuity_weight: 0.1
optimizer:
  name: adam
  lr: 0.1
  betas: [0.9, 0.99]
  schedule: cosine
train:
  epochs: 300
  eval_every: 50
  seed: 42
  device: cpu
