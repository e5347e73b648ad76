"""Keeps each rank's environment, threads, shared memory and exit apart from the others'."""
