# LoRA on 4-bit weights, which also do the sampling.
model:
  lora_rank: 16
  learning_rate: null # the recipe's default for LoRA
  quantization: 4bit
  activation_checkpointing: true
data:
  quantization: 4bit
