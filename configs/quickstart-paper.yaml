# The quick start's model and problems with the paper's method, ranked by rollouts.
model:
  policy: HuggingFaceTB/SmolLM2-135M-Instruct
  learning_rate: 1.0e-5
data:
  problems: arithmetic:128
  validation_problems: arithmetic:validation:200
  reward:
    class_path: RolloutReward
    init_args: {rollouts: 2}
  candidates: 4
  max_new_tokens: 96
  pairs_per_step: 16
trainer:
  max_epochs: 2
  check_val_every_n_epoch: 2
