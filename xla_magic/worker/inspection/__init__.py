"""Looks at a running cell without disturbing it: its frames, its waits and its batches."""
