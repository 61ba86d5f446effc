"""The `predict` kind: applies another job's model."""
