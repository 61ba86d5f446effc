"""The search on cards."""
