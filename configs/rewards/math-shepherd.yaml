# Math-Shepherd (Table 3).
data:
  reward: MathShepherd
