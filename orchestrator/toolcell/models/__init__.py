"""Requests to models. A client uses `catalog`, `specs`, `script` and `local`, which import no SDK."""
