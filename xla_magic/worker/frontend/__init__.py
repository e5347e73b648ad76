"""What a rank shows in the notebook, and what it asks there."""
