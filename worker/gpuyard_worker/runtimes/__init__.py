"""Users' own code: its folder, its user, its packages and its checkpoints."""
