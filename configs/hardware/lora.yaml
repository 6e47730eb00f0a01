# LoRA, at its own learning rate.
model:
  lora_rank: 16
  learning_rate: 1.0e-5
