"""The fixed waits and time-outs, in seconds. Tests make this clock run faster, in every process that they start."""

import os

_SECOND = 1 / float(os.environ.get("IMPALA_TEST_CLOCK_SPEED") or 1)

REPORT_EVERY = 2 * _SECOND
PLAIN_LINE_EVERY = 10 * _SECOND  # Where there is no terminal for a live display.
STALE_AFTER = 4 * REPORT_EVERY  # With no report for this long, a learner counts as not responding.
HEARTBEAT_EVERY = 1 * _SECOND  # At least, from a host that has work.
RECONNECT_AFTER = 0.5 * _SECOND
FIRST_BACKOFF = 0.25 * _SECOND  # Before an actor restarts. It doubles with each failure in a row.
SHARE_MEMORY = 4 * _SECOND  # How far back a share of time looks.
WARM_UP, REHEARSAL = 2 * _SECOND, 6 * _SECOND  # Of `impala check`.
TRACKER_GRACE = 30.0  # For a tracker to catch up at a run's end. It is others' code, which no clock makes faster.
