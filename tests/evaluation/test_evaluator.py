"""An env that crashes or hangs costs an evaluation, and nothing more."""

import os
import time

import pytest

from impala.checkpoints.folder import RunFolder
from impala.checkpoints.format import load_checkpoint
from impala.config.secrets import with_secrets
from impala.evaluation.evaluator import BackgroundEvaluator, EvaluationFailed, SerialEvaluator
from impala.evaluation.play import EvalRequest
from tests.run.runs import Scripted, train

REQUEST = EvalRequest(episodes=3, greedy=False, max_steps=100, seed=0)


def guarded(password):
    if password == "crash":
        os._exit(9)
    if password == "hang":
        time.sleep(300)
    return Scripted(usual=len(password))


@pytest.fixture
def stored(tmp_path):
    train(tmp_path, env=f"{__name__}:guarded", env_args={"password": "sesame"}, frames=1)
    return load_checkpoint(tmp_path, trust=True)


def test_a_serial_evaluation_gives_up_on_an_env_that_hangs(stored):
    evaluator = SerialEvaluator(step_timeout=0.5)
    evaluator.start(stored._replace(config=with_secrets(stored.config, {"password": "hang"})), REQUEST)
    with pytest.raises(EvaluationFailed, match="no step for"):
        evaluator.wait(lambda: False)


def test_a_background_evaluation_gets_the_runs_secrets_and_may_crash(stored, tmp_path):
    evaluator = BackgroundEvaluator(RunFolder(tmp_path))

    def scored(password):
        evaluator.start(stored._replace(config=with_secrets(stored.config, {"password": password})), REQUEST)
        assert not any(password.encode() in path.read_bytes() for path in tmp_path.glob(".evaluating-*/*"))
        return evaluator.wait(lambda: False)

    with pytest.raises(EvaluationFailed, match="code 9"):
        scored("crash")
    assert scored("sesame").scores == [6, 6, 6]
    assert not list(tmp_path.glob(".evaluating-*"))
