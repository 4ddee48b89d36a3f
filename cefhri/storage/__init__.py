"""A cell's persistent state: clips, labels and model versions. All of a cell's SQL is in this package."""
