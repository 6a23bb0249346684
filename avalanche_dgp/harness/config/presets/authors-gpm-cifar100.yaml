# 10-split CIFAR-100 as in the code of GPM, TRGP and SGP.
extends: split-cifar100
benchmark: split-cifar100
method: gpm
defense: none
class_order: natural
model: authors-alexnet
first_layer: shared
epochs: 200
patience: 6
batch_size: 64
lr: 0.01
lr_schedule: plateau
attacks: []
epsilons: []
similarity_samples: 0

options:
  gpm: {n_samples: 125}
  dgp: {n_samples: 125}
  trgp: {trust_samples: 125}

per_method:
  trgp: {options: {gpm: {exclude: ["*norm*"]}}}
  sgp: {lr: 0.05}
  # BatchNorm sees each task's part of a batch alone, which needs more than six samples.
  joint: {batch_size: 320, lr: 0.05}
