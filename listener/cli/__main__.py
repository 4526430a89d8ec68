"""Lets `python -m listener.cli` stand for `wakeq`."""

from listener.cli import main

if __name__ == "__main__":
    main()
