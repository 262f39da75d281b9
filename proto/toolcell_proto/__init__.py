"""What clients, orchestrators and workers must agree on: messages, the ledger and the file store."""
