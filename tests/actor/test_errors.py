import pytest

from impala.actor.errors import describe_error
from impala.envs.base import UnsupportedEnv
from impala.errors import UsageError
from impala.system.redaction import register_secret
from impala.wire.messages import MAX_TEXT, BadMessage, decode, encode


@pytest.mark.parametrize(
    ("error", "verdict"),
    [
        (ValueError("why"), "restarting"),
        (UsageError("why"), "unfit"),
        (BadMessage("shapes", "why"), "unfit"),
        (UnsupportedEnv("why"), "unsupported"),
    ],
)
def test_only_an_error_that_new_envs_could_cure_leads_to_a_restart(error, verdict):
    failure = describe_error(0, error)
    assert failure.verdict == verdict
    assert "why" in failure.text


def test_any_error_fits_in_a_message_and_shows_no_part_of_a_secret():
    register_secret("correct-horse-battery")
    # The secret is where the text is cut.
    failure = describe_error(0, UsageError("correct-horse-battery" + "\udcff" * (MAX_TEXT - 10)))
    assert "battery" not in decode(encode(failure)).text
