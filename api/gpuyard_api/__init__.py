"""The REST API, file storage and the dispatcher loop."""
