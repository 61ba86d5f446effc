"""The `rbm` kind: learns features with restricted Boltzmann machines."""
