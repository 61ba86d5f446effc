"""Reads users' data. The API previews an input from its start; a worker reads all of it, by the same rules."""
