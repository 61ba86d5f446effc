"""Starts servers, workers and Redis as processes. Nothing here imports their code."""
