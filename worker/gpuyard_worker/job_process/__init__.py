"""What runs inside a job's process when that is no command: a kind's function, or the self-test of a card."""
