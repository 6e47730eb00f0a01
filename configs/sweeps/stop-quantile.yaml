# A W&B sweep: the stop quantile (Figures 4 and 5). Trials share samples and forks.
program: cgpo_lightning
project: cgpo
method: grid
metric: {name: val/accuracy, goal: maximize}
parameters:
  data.stop_quantile: {values: [0.02, 0.04, 0.06, 0.08, 0.1]}
# Put your own config in place of quickstart-paper. It must set data.validation_problems.
command: ["${env}", "${interpreter}", -m, "${program}", fit, --config, quickstart-paper, --config, "${args_json}"]
