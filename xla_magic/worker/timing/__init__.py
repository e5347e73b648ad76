"""Accounts for a rank's time by the user's lines, and finds why it compiles again."""
