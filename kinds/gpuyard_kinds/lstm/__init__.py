"""The `lstm` kind: trains a model of text, character by character."""
