"""The Celery worker: hardware inventory, attempt supervision and the kinds' `run()`."""
