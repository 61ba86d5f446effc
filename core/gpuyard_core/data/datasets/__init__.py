"""What the kinds read from an input's files: matrices, examples with a target, labelled images and corpora."""
