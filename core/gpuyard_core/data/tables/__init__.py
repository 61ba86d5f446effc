"""Turns a table's cells into typed columns, whatever the format of its file."""
