"""Dataset statistics and contact sheets, for `cefhri inspect`."""
