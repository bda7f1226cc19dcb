"""Which folders a run may use."""

import pytest

from impala.checkpoints.folder import RunFolder
from impala.errors import UsageError
from tests.checkpoints.runs import contents, train


def test_a_second_learner_is_refused(run):
    first = RunFolder(run)
    first.claim()
    with pytest.raises(UsageError, match="another learner"):
        train(run)
    first.release()


@pytest.mark.parametrize("name", ["status.json", "config.toml", "metrics.jsonl", "checkpoints/mine.pt", "videos/a.mp4"])
def test_a_folder_of_the_users_own_is_refused_untouched(tmp_path, name):
    mine = tmp_path / name
    mine.parent.mkdir(exist_ok=True)
    mine.write_text("seed = 1")
    before = sorted(tmp_path.rglob("*"))
    with pytest.raises(UsageError, match=f"not a run folder.*{name.partition('/')[0]}"):
        train(tmp_path, env="CartPole-v1", frames=1)
    assert sorted(tmp_path.rglob("*")) == before
    assert mine.read_text() == "seed = 1"


def test_other_files_and_empty_folders_do_not_stop_a_run(tmp_path):
    (tmp_path / "slurm.log").write_text("mine")
    (tmp_path / "tensorboard").mkdir()
    assert train(tmp_path, env="CartPole-v1", frames=1)["updates"] == 1
    assert (tmp_path / "slurm.log").read_text() == "mine"


def test_discarding_a_run_leaves_the_users_files(run):
    (run / "notes.txt").write_text("mine")
    RunFolder(run).discard()
    assert [path.name for path in run.iterdir()] == ["notes.txt"]


@pytest.fixture
def sweep(tmp_path):
    """A sweep that has not written its best config yet."""
    folder = tmp_path / "sweep"
    (folder / "trials").mkdir(parents=True)
    (folder / "sweep.json").write_text("{}")
    return folder


@pytest.mark.parametrize("inner", ["", "trials", "config.toml", "curves.png/run"])
def test_a_run_is_refused_wherever_a_sweep_writes(cli, sweep, inner):
    before = sorted(sweep.rglob("*"))
    code, _, err = cli("train", "--serial", "--env", "CartPole-v1", "--frames", 1, "--run", sweep / inner)
    assert code == 2
    assert "sweep" in err.replace(str(sweep), "")
    assert sorted(sweep.rglob("*")) == before


@pytest.mark.parametrize("inner", ["checkpoints", "tensorboard/actors/x", "superseded", "passed.safetensors"])
def test_a_run_is_refused_wherever_another_run_writes(run, tmp_path, inner):
    link = tmp_path / "link"
    link.symlink_to(run)
    before = contents(run)
    for path in (run / inner, link / inner):
        with pytest.raises(UsageError, match="belongs to the run"):
            train(path, env="CartPole-v1", frames=1)
    assert contents(run) == before


def test_a_run_may_be_a_trial_or_lie_beside_the_files_of_another(run, sweep):
    for path in (sweep / "trials/000", sweep / "final", run / "fine-tuned"):
        folder = RunFolder(path)
        folder.claim()
        folder.release()
        assert path.is_dir()


def test_a_stored_run_resumes_where_a_new_one_would_be_refused(run):
    (run / "sweep.json").write_text("{}")
    assert train(run)["status"] == "finished"
