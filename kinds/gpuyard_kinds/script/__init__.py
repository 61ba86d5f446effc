"""The `script` kind: a user's own command, which the worker runs as it is."""
