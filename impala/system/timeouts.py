"""The fixed waits and time-outs, in seconds.

Tests shorten them through an environment variable, so that the processes that they start follow suit.
"""

import os

_SECOND = 1 / float(os.environ.get("IMPALA_TEST_CLOCK_SPEED") or 1)

REPORT_EVERY = 2 * _SECOND  # A learner writes its metrics and its status this often.
PLAIN_LINE_EVERY = 10 * _SECOND  # It prints a line this often where there is no terminal for a live display.
STALE_AFTER = 4 * REPORT_EVERY  # A learner that has not reported for this long counts as not responding.
HEARTBEAT_EVERY = 1 * _SECOND  # A host that has work sends a message at least this often.
RECONNECT_AFTER = 0.5 * _SECOND  # A host waits this long before it tries the learner again.
FIRST_BACKOFF = 0.25 * _SECOND  # The wait before an actor restarts. It doubles with each failure in a row.
SHARE_MEMORY = 4 * _SECOND  # How far back the shares of time spent waiting look.
WARM_UP = 2 * _SECOND  # `impala check` trains for this long before it measures the speed,
SPEED_CHECK = 6 * _SECOND  # and then measures for this long.
TRACKER_GRACE = 30.0  # A tracker may take this long to catch up at a run's end. Tests cannot make it any faster.
