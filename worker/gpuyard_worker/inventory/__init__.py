"""A worker's cards: what they are, whether they are well, and what its jobs do on them."""
