"""Plain PyTorch with torch.distributed, on CPU or CUDA."""
