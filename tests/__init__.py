import os

os.environ.setdefault("IMPALA_TEST_CLOCK_SPEED", "4")  # Before anything imports impala.system.timeouts.
