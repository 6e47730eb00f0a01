# A W&B sweep of the default recipe: forks or sampling × the check of sums. With neither, it is rejection sampling.
program: cgpo_lightning
project: cgpo
method: grid
metric: {name: val/accuracy, goal: maximize}
parameters:
  data.recipe.forks: {values: [true, false]}
  data.recipe.checks_sums: {values: [true, false]}
# Put your own config in place of quickstart.
command: ["${env}", "${interpreter}", -m, "${program}", fit, --config, quickstart, --data.recipe=Search, --config, "${args_json}"]
