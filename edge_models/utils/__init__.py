"""Hardware detection, atomic file writes, the array cache, progress reporting and table parsing."""
