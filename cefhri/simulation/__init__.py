"""Federated training of simulated cells in one process or on Ray."""
