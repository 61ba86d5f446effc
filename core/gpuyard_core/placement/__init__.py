"""Which job runs where, as pure functions over plain data."""
