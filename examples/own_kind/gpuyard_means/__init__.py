"""The `means` kind: gives the mean of each column of a table."""
