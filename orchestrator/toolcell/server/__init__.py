"""`toolcell serve`: the client over HTTP, and a page for people."""
