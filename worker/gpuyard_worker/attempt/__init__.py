"""Runs one rank of one attempt, from its claim to its end."""
