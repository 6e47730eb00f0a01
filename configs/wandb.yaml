# Log to Weights & Biases.
wandb:
  project: cgpo
