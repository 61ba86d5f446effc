"""Requests and files on their way to and from the server. Clients and workers both use it."""
