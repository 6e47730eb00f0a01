# ASPRM-D, the paper's reward for code.
data:
  reward: ASPRMD
