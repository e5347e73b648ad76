"""The IPython extension: magics, and care for the kernel that they run in."""
