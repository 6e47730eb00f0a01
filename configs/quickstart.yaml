# SmolLM2-135M on built-in arithmetic problems, of which 48 have a solution: a few minutes on 2 CPU cores.
model:
  policy: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  problems: arithmetic:worked:112
  validation_problems: arithmetic:validation:120
  max_new_tokens: 96
trainer:
  check_val_every_n_epoch: 8
