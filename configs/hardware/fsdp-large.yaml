# Shard over all GPUs, with 8-bit AdamW and activation checkpointing: 32B on eight 80 GB cards.
model:
  optimizer: adamw_8bit
  activation_checkpointing: true
trainer:
  strategy: fsdp
  precision: bf16-mixed
