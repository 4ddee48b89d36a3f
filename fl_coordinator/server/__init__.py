"""The coordinator: client tracking, scheduling, and the rounds of a training run."""
