"""The `knn` kind: finds each row's nearest neighbours."""
