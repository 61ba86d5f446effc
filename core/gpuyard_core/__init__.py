"""What servers and workers share: the job model, placement, the store and the data readers."""
