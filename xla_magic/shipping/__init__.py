"""What crosses between the notebook and the ranks: the cell's module, its variables, results."""
