"""--verify: compares the first steps on the ranks with those of one plain process."""
