from pathlib import Path

import pytest

from impala.cli.parser import Parser
from impala.cli.run_options import add_run_options, read_request
from tests.config.resolving import resolved

RELEASED_CONFIG = Path(__file__).parents[1] / "fixtures/format-1/run/config.toml"


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("--env CartPole-v1 --atari.screen-size 44 --model.layer-norm false", "--atari.screen-size --model.layer-norm"),
        ("--icm.bonus-weight 1 --model.core-size 8", "--model.core-size --icm.bonus-weight"),
        ("--eval.greedy --eval.max-steps 50", "--eval.greedy"),  # The check of the best weights reads the limit.
        ("--model.core lstm --model.core-size 8 --optim.segment 4", "--optim.segment"),
        ("--algo sarsa --loss.double false", "--loss.double"),
        ("--loss.correction none --loss.trust-region 0.3", "--loss.trust-region"),
        ("--env ALE/Pong-v5 --atari.screen-size 44 --curiosity icm --icm.bonus-weight 1", ""),
        ("--loss.correction none --model.core lstm", ""),
        ("--loss.correction none --loss.kl-weight 0.3", "--loss.kl-weight"),
        ("--loss.advantage-lam 0.95", "--loss.advantage-lam"),
        ("--env CartPole-v1 --loss.advantage-lam-frames 1M", "--loss.advantage-lam-frames"),
        ("--loss.advantage-lam 1 --loss.advantage-lam-frames 1M", "--loss.advantage-lam-frames"),
        ("--loss.advantage-lam 1", ""),
        ("--loss.lam 0.4", ""),
        ("--env CartPole-v1 --loss.advantage-lam 0.5 --loss.advantage-lam-frames 1M", ""),
        ("--preset gpu --model.core lstm", ""),
        ("--preset paper", ""),
        pytest.param(f"--config {RELEASED_CONFIG}", "", id="a released run's config"),
    ],
)
def test_a_flag_that_the_run_will_never_read_is_named_in_a_warning(caplog, flags, named):
    parser = Parser()
    add_run_options(parser)
    request = read_request(parser.parse_command(flags.split(), began=0))
    resolved(request.settings)
    warned = [message.split()[0] for message in caplog.messages if "no effect" in message]
    assert warned == named.split()


def test_the_warning_comes_when_the_flag_is_given_and_not_on_each_resume(cli, caplog):
    train = ["train", "--serial", "--run", "run", "--fleet.unroll", 4]
    assert cli(*train, "--env", "CartPole-v1", "--frames", 1, "--optim.lstm-segment", 7)[0] == 0
    assert cli(*train, "--frames", 100)[0] == 0
    assert caplog.text.count("--optim.lstm-segment has no effect") == 1
