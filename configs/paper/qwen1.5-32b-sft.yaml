# Table 6: Qwen1.5-32B-SFT.
model:
  policy: xinlai/Qwen1.5-32B-SFT
  beta: 0.3
  learning_rate: 5.0e-7
data:
  problems: xinlai/Math-Step-DPO-10K
  template: alpaca
  stop: [] # as in the paper, only EOS and the length limit end a response
  reward: ASPRML
  max_new_tokens: 2048
  pairs_per_step: 128
trainer:
  max_epochs: 4
  gradient_clip_val: 1.0
