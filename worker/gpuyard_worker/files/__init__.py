"""What lies on a worker's disk: its cache, and each attempt's inputs, working folder and outputs."""
