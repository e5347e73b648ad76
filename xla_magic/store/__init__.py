"""A run's events: the Run that they build, and the folder that holds them."""
