"""Federated strategies: the phases of a training run, and their order."""
