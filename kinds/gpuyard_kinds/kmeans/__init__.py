"""The `kmeans` kind: clusters rows."""
