"""In the kernel: the session, and all that reads or changes the notebook for a run."""
