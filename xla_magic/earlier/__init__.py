"""The module paths of release 0.1. See aliases.py."""
