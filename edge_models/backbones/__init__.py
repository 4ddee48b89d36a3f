"""Pretrained checkpoints: locating them, and converting each model type to the layers of `vit`."""
