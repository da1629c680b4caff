# Uses the loss that custom_loss.py registers, in place of the ponder term.
data: {name: annuli}
model: {stem: none, augment: 1}
loss: {task: punctual, options: {deadline: 0.5}, ponder_weight: 0}
optimizer: {lr: 0.02}
train: {epochs: 5}
