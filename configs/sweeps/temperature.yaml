# A W&B sweep: the sampling temperature (Figure 7).
program: cgpo_lightning
project: cgpo
method: grid
metric: {name: val/accuracy, goal: maximize}
parameters:
  data.temperature: {values: [0.5, 0.7, 0.9, 1.1]}
# Put your own config in place of quickstart-paper. It must set data.validation_problems.
command: ["${env}", "${interpreter}", -m, "${program}", fit, --config, quickstart-paper, --config, "${args_json}"]
