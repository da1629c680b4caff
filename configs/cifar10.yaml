# CIFAR-10, with a convolutional field on the stem's 8 × 8 feature maps. It is meant for a GPU.
name: cifar10
data:
  name: cifar10
  validation_fraction: 0.05
model:
  stem: conv
  stem_channels: [32, 64]
  field: conv
  field_hidden: [64]
  halting: conv
  halting_hidden: [8]
  activation: silu
  t_max: 2.5
solver:
  method: tsit5
  rtol: 1e-3
  atol: 1e-3
loss:
  task: cross_entropy
  label_smoothing: 0.1
  ponder_weight: 0.01
optimizer:
  name: adamw
  lr: 1e-3
  weight_decay: 0.05
  schedule: {name: cosine, warmup_steps: 200}
  clip_norm: 5
train:
  epochs: 30
  batch_size: 128
  monitor: accuracy
  patience: 8
  seed: 42
