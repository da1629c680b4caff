# Halting that pays: learn to add numbers of up to 10 bits, and then add numbers of 32.
# Each sum runs until its longest carry has arrived.
name: addition
data:
  name: 32_bit_sums
model:
  field: conv
  field_hidden: [32]
  settle_time: 12
train:
  epochs: 8
  batch_size: 32
  seed: 42
  device: cpu
