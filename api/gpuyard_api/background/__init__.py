"""Loops that a server runs beside its requests."""
