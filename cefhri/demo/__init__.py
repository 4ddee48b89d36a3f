"""A whole plant on one machine, and synthetic video for it."""
