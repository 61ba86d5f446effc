"""What the container runtime needs of a Docker engine."""
