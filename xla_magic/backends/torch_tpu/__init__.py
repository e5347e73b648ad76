"""TorchTPU: plain PyTorch and torch.distributed, with the TPU as a device."""
