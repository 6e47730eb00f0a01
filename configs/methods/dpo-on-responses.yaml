# DPO on whole responses: each right sample of a problem against each wrong one.
model:
  nll_weight: 0.0
data:
  reward: null
  candidates: 0
  branches: full
  samples_per_problem: 4
  temperature: 0.7
  rounds: 1
