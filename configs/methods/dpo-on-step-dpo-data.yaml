# DPO on Step-DPO data: its full continuations, at Step-DPO's settings for 7B.
model:
  beta: 0.5
data:
  problems: null
  pairs: xinlai/Math-Step-DPO-10K
  branches: full
trainer:
  max_epochs: 8
