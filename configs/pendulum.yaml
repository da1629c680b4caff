# Learns a driven pendulum's field from 32 noisy runs, with irregular times and missing values.
name: pendulum
data:
  name: pendulum
model:
  kind: trajectory
  field_hidden: [64, 64]
  activation: tanh
  segment: 4
solver:
  method: bosh3
  rtol: 1e-3
  atol: 1e-3
loss:
  task: mse
optimizer:
  name: adam
  lr: 1e-2
  schedule: cosine
train:
  epochs: 300
  batch_size: 320
  eval_every: 50
  seed: 42
  device: cpu
