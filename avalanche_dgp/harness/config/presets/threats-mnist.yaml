# The same digits three times, while threats become known. Not from a paper.
extends: robust-permuted-mnist
stream: repeated
scenario: domain
n_tasks: 3
method: sgd
epochs: 2
test_samples: 1000

threats: {linf: 0, l2: 1, patch: 2}
attacks: [linf, l2, patch, l1]
attack_settings:
  linf: {kind: pgd, eps: 0.1, steps: 30}
  l2: {kind: pgd, norm: l2, eps: 1.5, step_size: 0.25, steps: 30}
  patch: {kind: patch, options: {size: 5}}
  l1: {kind: pgd, norm: l1, eps: 10, steps: 30}
epsilons: []
similarity_samples: 0

options:
  adversarial: {eps: null, step_size: null, keep_worst: false, warmup: 0}
