"""How the ranks of a cell agree with each other, on values and on when to stop."""
