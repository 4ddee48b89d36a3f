"""Streaming inference on an exported graph, without PyTorch."""
