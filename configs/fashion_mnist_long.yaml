# The main model on Fashion-MNIST, trained for longer and with adaptive steps.
name: fashion_mnist_long
data:
  name: fashion_mnist
  validation_fraction: 0.05
model:
  stem: conv
  stem_channels: [16, 32]
  dim: 64
  field_hidden: [64]
  halting_hidden: [16]
  activation: silu
  t_max: 2.5
  eps: 1e-4
  readout: mean_field
solver:
  method: tsit5
  rtol: 1e-4
  atol: 1e-4
loss:
  task: cross_entropy
  ponder_weight: 0.01
optimizer:
  name: adamw
  lr: 3e-3
  schedule: {name: cosine, warmup_steps: 100}
train:
  epochs: 6
  batch_size: 128
  monitor: accuracy
  seed: 42
