"""The kinds of job, one folder each, and what the `run()` of any kind is given."""
