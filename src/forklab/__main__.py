"""`python -m forklab`."""

from forklab.cli import main

main()
