# The same photographs three times, while threats become known. Not from a paper. For new classes
# with each threat, set stream=split and scenario=task.
extends: robust-split-cifar100
stream: repeated
scenario: domain
n_tasks: 3
method: sgd
epochs: 1
lr_schedule: cosine
later_lr: null
test_samples: 1000

threats: {linf: 0, l2: 1, l1: 2}
attacks: [linf, l2, l1, patch]
attack_settings:
  linf: {kind: pgd, eps: 4/255, steps: 10}
  l2: {kind: pgd, norm: l2, eps: 0.5, steps: 10}
  l1: {kind: pgd, norm: l1, eps: 12, steps: 10}
  patch: {kind: patch, steps: 10, options: {size: 3, places: 32, finalists: 2}}

options:
  adversarial: {eps: null, step_size: null}
