"""Saves a job's checkpoint while it runs, with its outputs as they then were, so that both outlive its worker."""
