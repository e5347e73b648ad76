"""In the kernel: the magics, their completion, the doctor and the kernel's guard."""
