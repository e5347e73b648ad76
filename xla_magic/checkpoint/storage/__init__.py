"""Where saves lie, and who may write there."""
