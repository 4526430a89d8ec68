"""Lets `python -m wakeq` stand for the `wakeq` command."""

from wakeq.cli import main

main()
