"""One file for each library that is adapted in the ranks. None imports its library."""
