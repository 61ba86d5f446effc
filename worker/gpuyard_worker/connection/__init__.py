"""All that a worker says to its server: its membership, its leases, and its attempts' files and logs."""
