"""Process-level support for the nodes: logging, scheduling priority, signals and timers."""
