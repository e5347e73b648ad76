"""--data-parallel: runs a cell that was written for one GPU on all cores.

The cell runs once on each host. Its batches are marked as split by rows, and the backend's compiler
shares out the work and adds the collectives. A mark never changes a value, and neither does the
place of a sync, so a wrong guess about either costs only speed.
"""
