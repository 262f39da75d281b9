"""The Celery task that runs one call, and the sandboxes that it runs in."""
