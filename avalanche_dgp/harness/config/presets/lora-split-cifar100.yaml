# Adapters on a pretrained transformer, at a size that one core can train. Not from a paper: the
# rates were chosen on validation data, by experiments/lora_search.py.
extends: split-cifar100
method: soft-dgp
defense: adversarial
model: pretrained/facebook/dinov2-small
model_options: {image_size: 42, lora_rank: 16}
first_layer: shared
loss_classes: current
train_samples: 1200
test_samples: 100
epochs: 1
batch_size: 16
optimizer: adam
fresh_optimizer: true
lr: 0.004
layer_lr: {"*head": 0.002}
lr_schedule: linear

attacks: [pgd]
attack_settings:
  pgd: {eps: 2/255, step_size: 0.5/255, schedule: ends}
epsilons: []
similarity_samples: 0

options:
  adversarial: {eps: 2/255, steps: 1, step_size: 2.5/255, keep_worst: false, warmup: 0.5}
  gpm: {threshold: 0.95, threshold_step: 0, n_samples: 200}
  dgp: {threshold: 0.95, gradient_threshold: 0.95, threshold_step: 0, n_samples: 200}
  soft-dgp: {n_samples: 200}

per_method:
  sgd: {later_lr: 0.001}
  gpm: {later_lr: 0.001}
  dgp: {later_lr: 0.001}
  soft-dgp: {later_lr: 0.001}
