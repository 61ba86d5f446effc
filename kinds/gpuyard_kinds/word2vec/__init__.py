"""The `word2vec` kind: learns a vector for each word of a text."""
