"""The `mlp` kind: trains a multilayer perceptron on a table."""
