"""What runs inside a rank: the cell, and everything that makes it feel like a notebook's."""
