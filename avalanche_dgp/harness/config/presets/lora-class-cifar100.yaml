# Adapters on a pretrained transformer, without task labels or stored samples. Not from a paper:
# the settings were chosen on validation data, by experiments/lora_search.py.
extends: lora-split-cifar100
scenario: class
attack_settings:
  pgd: {schedule: last}
  sieve: {kind: sieve, eps: 2/255, schedule: last}

per_method:
  soft-dgp:
    later_lr: 0.0015
    options: {soft-dgp: {stiffness: 50}, adversarial: {warmup: 0.1}}
  joint: {lr: 0.001, loss_classes: seen}
