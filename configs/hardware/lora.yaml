# LoRA, at its own learning rate.
model:
  lora_rank: 16
  learning_rate: null # the recipe's default for LoRA
