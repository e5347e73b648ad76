"""Objects as a graph: what each holds, how that changed, and how to repeat the change."""
