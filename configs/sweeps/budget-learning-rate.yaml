# A W&B sweep of the default recipe: the budget × the learning rate × the rounds.
program: cgpo_lightning
project: cgpo
method: grid
metric: {name: val/accuracy, goal: maximize}
parameters:
  data.budget: {values: [20000, 40000, 80000]}
  data.rounds: {values: [4, 8]}
  model.learning_rate: {values: [6.0e-5, 1.0e-4]}
# Put your own config in place of quickstart.
command: ["${env}", "${interpreter}", -m, "${program}", fit, --config, quickstart, --config, "${args_json}"]
