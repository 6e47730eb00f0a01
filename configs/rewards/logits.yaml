# Table 3's Logits: an ablation, which can cost accuracy.
data:
  reward: LogitsReward
