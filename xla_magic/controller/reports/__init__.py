"""Explains a failed attempt in words. All of it is pure functions of the ranks' statuses."""
