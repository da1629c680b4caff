# A ball inside a shell, in 1-D. The set-up is that of github.com/LucasGrasso/AIT.
name: annuli_1d
data:
  name: annuli
  dim: 1
model:
  stem: none
  field_hidden: [64, 64]
  halting_hidden: [64]
  activation: tanh
  time_dependent: true
  h_min: 1
  t_max: 1
solver:
  engine: auto
  method: tsit5
  rtol: 1e-3
  atol: 1e-3
  dt: 0.01  # The first step.
  adjoint: gauss
loss:
  task: huber
  ponder_weight: 1e-3
optimizer:
  name: adam
  lr: 1e-3
train:
  epochs: 100
  batch_size: 256
  drop_last: true
  seed: 42
  device: cpu
