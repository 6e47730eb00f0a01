# The share of rollouts that reach the answer. Needs no reward model.
data:
  reward: RolloutReward
