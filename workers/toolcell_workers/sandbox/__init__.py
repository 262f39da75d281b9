"""The worker's side of sandboxes: their containers, the stream to each, and the warm pool."""
