"""How ranks get the modules that the notebook has imported, with what it did to them."""
