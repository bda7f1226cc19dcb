"""Start actors: the same as `impala actor`."""

import sys

from impala.cli import main

if __name__ == "__main__":
    sys.exit(main(["actor", *sys.argv[1:]]))
