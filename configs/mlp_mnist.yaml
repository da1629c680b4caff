# The baseline that integrates nothing: 784 → 32 → 10, with MSE on one-hot labels.
name: mlp_mnist
data:
  name: mnist
  fallback: mnist_5k  # Used, with a notice, only if the full set cannot be found or downloaded.
model:
  kind: mlp
  hidden: [32]
  activation: relu
loss:
  task: mse
optimizer:
  name: adam
  lr: 1e-3
train:
  epochs: 20
  batch_size: 256
  seed: 42
