"""`Client`, `Job` and `Sweep`, and how a spec and its inputs are submitted."""
