# SmolLM2-135M on the built-in arithmetic problems: a few minutes on 2 CPU cores.
model:
  policy: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  problems: arithmetic:560
  validation_problems: arithmetic:validation:150
  max_new_tokens: 96
trainer:
  check_val_every_n_epoch: 8
