"""Tensors and run state as bytes."""
