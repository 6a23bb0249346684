# Our comparison under adversarial training. Not from a paper: the settings of each method were
# chosen on validation data, by experiments/robust_cifar100_search.py.
extends: split-cifar100
method: soft-dgp
defense: adversarial
model: convnet
first_layer: copy
epochs: 3
batch_size: 128
optimizer: adam
lr: 0.003
lr_schedule: linear

attacks: [pgd, pgd-curve, sieve]
attack_settings:
  pgd: {schedule: ends}
  pgd-curve: {kind: pgd, eps: 4/255, step_size: 1/255, steps: 10, random_start: false, n_samples: 100}
  sieve: {kind: sieve, eps: 4/255, n_samples: 200, schedule: last}
  apgd: {eps: 4/255, n_samples: 30}
  autoattack: {eps: 4/255, n_samples: 30}
epsilons: []
similarity_samples: 0

options:
  adversarial: {steps: 1, step_size: 5/255, keep_worst: false}
  gpm: {threshold: 0.94, threshold_step: 0, n_samples: 300}
  dgp: {threshold: 0.95, gradient_threshold: 0.7, threshold_step: 0, n_samples: 300}
  sgp: {scale: 30}
  ewc: {ewc_lambda: 30000}
  lwf: {alpha: 10}

per_method:
  soft-dgp: {later_lr: 0.008}
  frozen: {lr: 0.008}
  sgd: {later_lr: 1e-4}
