# Adapters on a pretrained transformer, without task labels or stored samples. Not from a paper.
extends: lora-split-cifar100
scenario: class
attack_settings:
  pgd: {schedule: last}
