# A convolutional field and halting unit on the image itself, as in github.com/LucasGrasso/AIT.
# It is meant for a GPU.
name: conv_mnist
data:
  name: mnist
  fallback: mnist_5k  # Used, with a notice, only if the full set cannot be found or downloaded.
model:
  stem: none
  field: conv
  field_hidden: [64, 64]
  halting: conv
  halting_hidden: [8]
  activation: softplus
  time_dependent: true
  h_min: 1
  t_max: 1
solver:
  method: tsit5
  rtol: 1e-3
  atol: 1e-3
loss:
  task: cross_entropy
  ponder_weight: 1e-3
optimizer:
  name: adam
  lr: 1e-3
train:
  epochs: 50
  batch_size: 256
  seed: 42
