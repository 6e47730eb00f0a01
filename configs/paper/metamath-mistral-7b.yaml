# Table 6: MetaMath-Mistral-7B.
model:
  policy: meta-math/MetaMath-Mistral-7B
  beta: 0.1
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
