# Table 6: DeepSeek-R1-Distill-Qwen-1.5B.
model:
  policy: deepseek-ai/DeepSeek-R1-Distill-Qwen-1.5B
  beta: 0.1
  learning_rate: 5.0e-7
  activation_checkpointing: true  # one pair can be 32,000 tokens
data:
  problems: xinlai/Math-Step-DPO-10K
  template: chat-boxed
  reward: ASPRML
  max_new_tokens: 32768
  pairs_per_step: 128
trainer:
  max_epochs: 4
  gradient_clip_val: 1.0
