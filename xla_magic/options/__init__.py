"""The options of a run: declared once, and read from a magic's line or from spawn()."""
