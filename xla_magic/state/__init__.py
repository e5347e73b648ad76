"""Carries the notebook's state to the ranks, and their results back. See docs/maintainers/state.md.

`packing` writes what a cell needs into one pickle, and `loading` reads it in a rank. `results` is
the way back. `kept` remembers what kept ranks have, so that a later cell sends only the changes.
"""
