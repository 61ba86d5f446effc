"""What the kinds that train a neural network share."""
