"""File formats: how each is recognised, decoded and written."""
