"""PyTorch/XLA, on a TPU or on CPU."""
