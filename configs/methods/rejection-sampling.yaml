# Rejection sampling: no forks, and the likelihood of the samples that are right. Set data.rounds for several rounds.
data:
  reward: null
  candidates: 0
  rounds: 1
