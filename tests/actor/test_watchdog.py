import contextlib
import io
import pdb
import signal
import time

import pytest

from impala.actor.watchdog import Stuck, Watchdog


@pytest.fixture
def watchdog():
    with contextlib.closing(Watchdog()) as watchdog:
        yield watchdog


def test_only_a_section_that_outlasts_its_limit_is_interrupted(watchdog):
    for _ in range(10):
        with watchdog.limit(0.3):
            time.sleep(0.05)
    time.sleep(0.5)
    with pytest.raises(Stuck), watchdog.limit(0.3):
        time.sleep(60)


def test_code_that_swallows_the_interruption_is_interrupted_again_and_named(watchdog, caplog):
    with pytest.raises(Stuck), watchdog.limit(0.1):
        with contextlib.suppress(BaseException):
            time.sleep(60)
        time.sleep(60)
    assert "stuck where it cannot be interrupted" in caplog.text


def test_the_programs_own_alarm_is_left_alone(watchdog):
    handler = signal.getsignal(signal.SIGALRM)
    seconds_left, _ = signal.getitimer(signal.ITIMER_REAL)
    with watchdog.limit(0.5):
        assert signal.getsignal(signal.SIGALRM) is handler
        assert signal.getitimer(signal.ITIMER_REAL)[0] == pytest.approx(seconds_left, abs=5)


def test_someone_in_a_debugger_is_not_interrupted(watchdog):
    output = io.StringIO()
    commands = io.StringIO("import time; time.sleep(0.6); 'done'\n")
    debugger = pdb.Pdb(stdin=commands, stdout=output, nosigint=True, readrc=False)
    debugger.use_rawinput = False
    with watchdog.limit(0.1):
        debugger.runcall(lambda: None)
    assert "'done'" in output.getvalue()
