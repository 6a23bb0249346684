"""The strategies under which a defence would silently do nothing, and why."""

NO_GRADIENTS = {
    "StreamingLDA": "StreamingLDA has no gradients",
    "AR1": "AR1 has a training step of its own, which replays hidden activations",
    "ExpertGateStrategy": "ExpertGate trains a separate model for each task",
    "LearningToPrompt": "LearningToPrompt computes part of its forward pass without gradients",
    "VAETraining": "VAETraining has no classification loss",
    "AETraining": "AETraining has no classification loss",
}
NO_EXTRA_LOSS = NO_GRADIENTS | {
    "SupervisedMetaLearningTemplate": "MER and LaMAML let no plugin add to their loss",
}
