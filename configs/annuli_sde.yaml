# The annuli in 2-D with a halting SDE, whose noise is learned.
name: annuli_sde
data:
  name: annuli
  dim: 2
model:
  stem: none
  field_hidden: [64, 64]
  halting_hidden: [64]
  activation: tanh
  time_dependent: true
  h_min: 1
  t_max: 1
  noise: 0.2
  diffusion_hidden: [16]
solver:
  engine: auto
  method: euler
  dt: 0.05
  adjoint: backprop
loss:
  task: huber
  ponder_weight: 1e-3
optimizer:
  name: adam
  lr: 1e-3
train:
  epochs: 100
  batch_size: 256
  seed: 42
