"""What the layer and its tools cost in training."""
