"""Which failures give an actor new envs."""

import pytest

from impala.actor.restarts import RARE_UNROLLS, Restarts
from impala.wire.messages import Failure


def verdict_after(restarts, unrolls, verdict="unfit"):
    for _ in range(unrolls):
        restarts.note_unroll()
    return restarts.note_failure(Failure(actor=0, text="why", verdict=verdict), now=0).verdict


def test_an_env_that_is_unfit_from_the_start_is_given_up():
    restarts = Restarts()
    assert verdict_after(restarts, unrolls=0) == "unfit"
    assert not restarts.may_start(now=100)


def test_an_env_that_is_rarely_unfit_is_restarted_each_time():
    restarts = Restarts()
    assert verdict_after(restarts, unrolls=1) == "restarting"
    assert verdict_after(restarts, unrolls=RARE_UNROLLS) == "restarting"
    assert restarts.may_start(now=100)


@pytest.mark.parametrize("unrolls", [0, RARE_UNROLLS - 1])
def test_an_env_that_is_soon_unfit_again_is_given_up(unrolls):
    restarts = Restarts()
    assert verdict_after(restarts, unrolls=5) == "restarting"
    assert verdict_after(restarts, unrolls) == "unfit"


def test_an_env_that_the_run_would_misread_is_never_excused():
    assert verdict_after(Restarts(), RARE_UNROLLS, "unsupported") == "unsupported"
