"""The experiments of the CEFHRI paper (Khalid et al., 2023), as grids of simulated training runs."""
