"""A cell's local computation in each phase of a training run. `factory` assembles a trainer."""
