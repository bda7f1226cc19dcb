import sys

from impala.cli import main

sys.exit(main())
