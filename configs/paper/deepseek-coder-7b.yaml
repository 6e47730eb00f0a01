# Table 6: Deepseek-Coder-7B-Instruct-v1.5, on code.
model:
  policy: deepseek-ai/deepseek-coder-7b-instruct-v1.5
  beta: 0.1
  learning_rate: 5.0e-7
data:
  problems: newfacade/LeetCodeDataset
  template: chat
  reward: ASPRMD
  samples_per_problem: 4
  max_new_tokens: 2048
  pairs_per_step: 128
trainer:
  max_epochs: 4
  gradient_clip_val: 1.0
