"""The server's side of each kind of round: configure it, validate its updates, and aggregate them."""
