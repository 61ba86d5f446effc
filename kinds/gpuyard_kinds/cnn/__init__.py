"""The `cnn` kind: trains a convolutional network on images."""
