import logging

from impala.system.throttle import ThrottledLog


def test_a_flood_is_logged_at_a_bounded_rate(caplog):
    log = ThrottledLog()
    for _ in range(1000):
        log.write(logging.WARNING, "junk", "junk")
    log.write(logging.WARNING, "other", "other")
    assert caplog.messages == ["junk"] * 5 + ["other"]
