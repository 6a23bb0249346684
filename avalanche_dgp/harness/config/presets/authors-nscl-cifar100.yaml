# 10-split CIFAR-100 as in the code of Adam-NSCL. Its authors hold BatchNorm by EWC, which "+ewc"
# adds. Without that, BatchNorm is frozen after the first task.
extends: split-cifar100
benchmark: split-cifar100
method: adam-nscl+ewc
defense: none
class_order: natural
augment: [crop, flip]
model: preact-resnet18
first_layer: shared
epochs: 80
batch_size: 32
optimizer: adam
fresh_optimizer: true
weight_decay: 5e-5
lr: 1e-4
later_lr: 5e-5
layer_lr: {"*head": 1e-3, "*norm*": 5e-4}
lr_schedule: steps
attacks: []
epsilons: []
similarity_samples: 0

options:
  adam-nscl: {mean_of: 32}
  adns: {mean_of: 32}

# The authors' weight is 100, on an importance that is 32 times Avalanche's.
per_method:
  adam-nscl+ewc: {options: {adam-nscl: {exclude: ["*norm*"]}, ewc: {ewc_lambda: 3200, only: "*norm*"}}}
  adam-nscl+sd+ewc: {options: {adam-nscl: {exclude: ["*norm*"]}, ewc: {ewc_lambda: 3200, only: "*norm*"}}}
  adns+ewc: {options: {adns: {exclude: ["*norm*"]}, ewc: {ewc_lambda: 3200, only: "*norm*"}}}
