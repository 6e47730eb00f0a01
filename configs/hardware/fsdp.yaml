# Shard over all GPUs.
trainer:
  strategy: fsdp
  precision: bf16-mixed
