# Step-DPO, at its own settings for 7B.
model:
  beta: 0.5
data:
  problems: null
  pairs: xinlai/Math-Step-DPO-10K
  branches: step
trainer:
  max_epochs: 8
