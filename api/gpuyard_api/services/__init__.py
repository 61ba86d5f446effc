"""What the routes and the background loops do."""
