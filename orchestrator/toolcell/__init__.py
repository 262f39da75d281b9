"""Run an AI model's tool calls in Docker sandboxes, from a queue, with one trace per job."""
