"""Federated training of aimNet: its strategies, trainer and coordinator."""
