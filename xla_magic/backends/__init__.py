"""The ways to run ranks on devices. Each plans its processes and has a runtime for them."""
