"""Watches over an attempt's processes from the worker: holds them to their lease and limits, and explains failures."""
