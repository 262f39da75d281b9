apiVersion: v2
name: toolcell
description: Runs an AI model's tool calls in Docker sandboxes, from a queue.
type: application
version: 0.1.0
appVersion: 0.1.0
# A worker's engine is a sidecar container, which starts before the worker and ends after it.
kubeVersion: ">=1.29.0-0"
