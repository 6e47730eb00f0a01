# All weights of a 7B model on one 80 GB card: bf16 with stochastic rounding, and 8-bit AdamW.
model:
  optimizer: adamw_8bit_stochastic
trainer:
  precision: bf16-mixed
