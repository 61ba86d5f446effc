"""The ways to run a user's script: as a process, as an isolated process, or in a container."""
