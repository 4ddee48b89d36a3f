"""The PyTorch networks: aimNet and its decoders."""
