"""Models. `specs` and `script` are light enough for a client; the rest runs in an orchestrator."""
