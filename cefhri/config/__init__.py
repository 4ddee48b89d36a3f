"""The schema of plant.yaml, and its loader."""
