# The paper's rule on problems with answers: rollouts rank the candidates, and two short branches make a pair.
data:
  reward:
    class_path: RolloutReward
    init_args: {rollouts: 2}
  candidates: 4
  pairs_per_step: 16
trainer:
  max_epochs: 2
