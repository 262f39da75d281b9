"""The sandbox's half of the network: whatever a tool connects to, it reaches the relay.

    HTTP clients ── proxy variables ──────────────▶ proxy ─────┐
    Python's sockets ── `sockets` ────────────────▶ proxy ─────┼─▶ `tunnel` ─▶ the worker's gate
    other clients ── `dns` gives a loopback address ▶ listener ┘

A server that the sandbox has started is reached directly, or by the proxy without the gate.
Nothing here is a protection. The sandbox has no other way out, and the gate decides each connection.
"""
