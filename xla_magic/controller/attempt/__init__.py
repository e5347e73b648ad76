"""Watches one attempt at a cell, and ends it."""
