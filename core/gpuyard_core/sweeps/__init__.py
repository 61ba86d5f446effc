"""What a user asks of a sweep: its grid of values, and the figure by which its jobs are ranked."""
