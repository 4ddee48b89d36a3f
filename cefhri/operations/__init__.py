"""Use cases that operate a plant, such as backups and benchmarks."""
