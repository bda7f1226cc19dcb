"""One start of a learner, in the caller's process."""

import signal

import pytest
import torch

import impala
from impala import native
from impala.checkpoints.format import load_checkpoint
from impala.system import machine
from tests.run.runs import BATCH, Scripted, train


def test_training_leaves_the_process_as_it_found_it(tmp_path):
    def process_state():
        handlers = signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)
        return torch.get_num_threads(), handlers, torch.get_rng_state().tolist()

    torch.set_num_threads(2)
    try:
        before = process_state()
        train(tmp_path, env="CartPole-v1", frames=1)
        assert process_state() == before
    finally:
        torch.set_num_threads(1)


def test_an_env_from_main_needs_serial_and_can_then_be_solved(tmp_path, monkeypatch):
    monkeypatch.setattr("__main__.make", Scripted, raising=False)
    with pytest.raises(ValueError, match="serial=True"):
        impala.train(impala.Config(env="__main__:make"), run=tmp_path)
    assert train(tmp_path, env="__main__:make", stop_at_score=1, frames=9 * BATCH)["own_score"] == 1


def test_a_serial_run_gives_the_same_weights_on_any_number_of_cores(tmp_path, monkeypatch):
    def weights(cores):
        monkeypatch.setattr(machine, "cores", lambda: cores)
        train(tmp_path / str(cores), frames=1, fleet={"envs": 2, "batch": 2, "unroll": 8})
        return load_checkpoint(tmp_path / str(cores)).state.tensors

    torch.testing.assert_close(weights(2), weights(12), atol=0, rtol=0)


def test_without_the_c_extension_atari_still_trains_and_one_line_says_how_to_get_it(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(native, "IS_BUILT", False)
    monkeypatch.delattr(native, "kernels", raising=False)
    assert train(tmp_path, frames=1, fleet={"envs": 2, "batch": 2, "unroll": 8})["status"] == "finished"
    assert caplog.text.count("install a C compiler") == 1
