"""Diagnostic checks of a cell or a coordinator, for `cefhri doctor`. `checks.run_checks` runs them."""
