"""What crosses between the notebook and the ranks: code, variables and results."""
