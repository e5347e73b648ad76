"""The pickler, and what it does for the objects that pickle alone would get wrong."""
