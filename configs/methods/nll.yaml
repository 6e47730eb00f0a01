# An NLL term on the chosen branch, which guards against collapse.
model:
  nll_weight: 1.0
