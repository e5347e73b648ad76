"""Finding hosts, reaching their agents, and checking them."""
