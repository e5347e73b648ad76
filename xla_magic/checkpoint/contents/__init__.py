"""What a save holds of the named objects, and how it gets back into them."""
