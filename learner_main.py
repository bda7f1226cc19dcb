"""Start a learner: the same as `impala learner`."""

import sys

from impala.cli import main

if __name__ == "__main__":
    sys.exit(main(["learner", *sys.argv[1:]]))
