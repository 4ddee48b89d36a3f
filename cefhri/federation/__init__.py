"""The federated client, its credentials, and the coordinator service."""
