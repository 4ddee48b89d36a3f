"""The coordinator's databases and files. All of its SQL is in this package."""
