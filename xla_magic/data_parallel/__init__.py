"""--data-parallel: runs a cell that was written for one GPU on all cores."""
