# Step-DPO-Confidence: that data, cut again by the policy's own confidence.
model:
  beta: 0.5
data:
  problems: null
  pairs: xinlai/Math-Step-DPO-10K
  branches: recut
trainer:
  max_epochs: 8
