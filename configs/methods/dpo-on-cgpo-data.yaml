# DPO on CGPO data: the same forks, with whole responses scored.
data:
  branches: full
