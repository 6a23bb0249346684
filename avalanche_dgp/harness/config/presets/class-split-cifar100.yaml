# Ten tasks of ten classes, without task labels. Methods that rehearse store 2,000 samples.
# Not from a paper.
extends: split-cifar100
scenario: class
method: soft-dgp
defense: adversarial
model: convnet
epochs: 2
batch_size: 64
optimizer: adam
lr: 0.002
lr_schedule: linear

attacks: [pgd]
attack_settings:
  pgd: {eps: 2/255, step_size: 0.5/255, n_samples: 150}
  sieve: {kind: sieve, eps: 2/255, n_samples: 100, schedule: last}
  apgd: {n_samples: 50, schedule: last}
  autoattack: {n_samples: 100, schedule: last}
epsilons: []
similarity_samples: 0

options:
  adversarial: {eps: 2/255, steps: 1, step_size: 2.5/255, keep_worst: false}
  moment-replay: {layer: head, clusters: 1, n_samples: 2000}

# Chosen on validation data.
per_method:
  soft-dgp: {options: {soft-dgp: {stiffness: 500}}}
  replay: {lr: 0.006}
  flair: {lr: 0.006}
