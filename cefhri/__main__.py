"""The entry point of `python -m cefhri`."""

from cefhri.cli import main

main()
