"""What the kernel, the agents and the ranks say to each other, and how it is framed."""
