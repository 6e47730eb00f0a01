"""Token ids in; ids and confidences out. Shared by building, the rollout reward and evaluation."""
