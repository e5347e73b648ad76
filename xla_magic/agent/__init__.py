"""One process on each host, which starts ranks and relays for them. Standard library only."""
