# A W&B sweep: samples per problem (Figure 3).
program: cgpo_lightning
project: cgpo
method: grid
metric: {name: val/accuracy, goal: maximize}
parameters:
  data.samples_per_problem: {values: [1, 2, 4, 8]}
# Put your own config in place of quickstart-paper. It must set data.validation_problems.
command: ["${env}", "${interpreter}", -m, "${program}", fit, --config, quickstart-paper, --config, "${args_json}"]
