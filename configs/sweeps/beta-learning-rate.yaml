# A W&B sweep: β × learning rate. All trials share one build.
program: cgpo_lightning
project: cgpo
method: grid
metric: {name: val/accuracy, goal: maximize}
parameters:
  model.beta: {values: [0.1, 0.3, 1.0]}
  model.learning_rate: {values: [5.0e-7, 2.0e-6, 1.0e-5]}
# Put your own config in place of quickstart-paper. It must set data.validation_problems.
command: ["${env}", "${interpreter}", -m, "${program}", fit, --config, quickstart-paper, --config, "${args_json}"]
