"""A run: launching it, watching over its ranks, explaining its failure, and its record."""
