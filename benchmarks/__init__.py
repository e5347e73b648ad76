"""Measures xla_magic beside its peers in real kernels. See docs/reference/performance.md."""
