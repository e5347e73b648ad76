"""Notices the mistakes that train wrongly without any error. docs/warnings.md lists them."""
