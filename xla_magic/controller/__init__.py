"""Takes a RunSpec through its attempts. It imports neither IPython nor torch."""
