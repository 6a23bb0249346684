# 10-split CIFAR-100 as in the code of GPM, TRGP and SGP.
extends: decoupling-cifar100
benchmark: split-cifar100
method: gpm
class_order: natural
model: authors-alexnet
epochs: 200
patience: 6
batch_size: 64
lr: 0.01
lr_schedule: plateau

options:
  trgp: {trust_samples: 125}

per_method:
  trgp: {options: {gpm: {exclude: ["*norm*"]}}}
  sgp: {lr: 0.05}
  # BatchNorm sees each task's part of a batch alone, which needs more than six samples.
  joint: {batch_size: 320, lr: 0.05}
