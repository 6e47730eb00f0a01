# Qwen2.5-Math-PRM (Table 3).
data:
  reward: QwenMathPRM
