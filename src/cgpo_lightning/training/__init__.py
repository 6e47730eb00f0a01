"""What an optimizer step needs: the model, its gradients, the optimizers, sharding and memory."""
