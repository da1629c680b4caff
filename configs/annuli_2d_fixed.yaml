# annuli_2d with the usual neural ODE, in which every sample runs to t_max.
name: annuli_2d_fixed
data:
  name: annuli
  dim: 2
model:
  kind: fixed_time
  stem: none
  field_hidden: [64, 64]
  activation: tanh
  time_dependent: true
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
optimizer:
  name: adam
  lr: 1e-3
train:
  epochs: 100
  batch_size: 256
  drop_last: true
  seed: 42
  device: cpu
