# The paper's method with a larger model as the reward. Name one that is better at your task than the policy.
data:
  reward:
    class_path: TeacherReward
    init_args: {model: HuggingFaceTB/SmolLM2-360M-Instruct}
