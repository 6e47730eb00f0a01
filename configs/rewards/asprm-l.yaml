# ASPRM-L, the paper's reward for maths.
data:
  reward: ASPRML
