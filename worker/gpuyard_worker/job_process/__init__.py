"""What runs inside a job's process when that is gpuyard's own code: a built-in kind, or the self-test of a card."""
