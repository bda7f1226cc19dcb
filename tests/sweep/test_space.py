"""What --vary accepts, and what it refuses before anything starts."""

import pytest

from impala.sweep.space import grid_points, read_space


def test_values_are_typed_as_a_run_would_hold_them_and_ranges_are_divided_to_fit():
    space = read_space(["Optim.LR = 1e-4..1e-2", "frames=10k,1M", "env-arg.Name=a,2", "loss.lam=0.5..1"], {})
    points = grid_points(space, most=36)
    assert len(points) == 36
    assert points[0] == {"optim.lr": 1e-4, "frames": 10_000, "env_args.Name": "a", "loss.lam": 0.5}
    assert points[16] == {"optim.lr": 1e-3, "frames": 10_000, "env_args.Name": 2, "loss.lam": 0.75}


def test_commas_in_brackets_stay_and_the_ends_of_a_range_are_not_rounded():
    space = read_space(["env_args.shape=[1,2],[3,[4]],[1,2]", "loss.discount=0.9..0.99999"], {})
    points = grid_points(space, most=None)
    assert len(points) == 8
    assert points[-1] == {"env_args.shape": [3, [4]], "loss.discount": 0.99999}


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--vary", "optim.rl=1,2"], "unknown setting 'optim.rl'; did you mean optim.lr"),
        (["--vary", "loss.entropy=1,2"], "unknown setting 'loss.entropy'"),
        (["--vary", "optim.lr=1,fast"], "optim.lr = 'fast'"),
        (["--vary", "optim.lr=2..1"], "from a lower number to a higher"),
        (["--vary", "optim.lr"], "should be KEY=A,B"),
        (["--vary", "optim.lr=1", "--vary", "optim.lr=2"], "twice"),
        (["--vary", "algo=impala,pop"], "unknown algo 'pop'"),
        (["--vary", "env=CartPole-v1,Nope"], "unknown env 'Nope'"),
        (["--vary", "env_args=1,2"], "should be KEY=A,B"),
        (["--vary", "seed=1,2"], "--seeds"),
        (["--vary", "env_args.gravty=1,2"], "gravty"),
        (["--vary", "env_args.render_mode=from-env:NOT_SET_ANYWHERE"], "NOT_SET_ANYWHERE"),
        (["--vary", "model.width=8,16", "--method", "pbt"], "cannot vary model.width"),
        (["--vary", "env=CartPole-v1,Acrobot-v1", "--method", "pbt"], "cannot vary env"),
        (["--vary", "optim.lr=1", "--method", "pbt"], "at least two trials"),
    ],
)
def test_a_mistake_is_refused_before_anything_starts(cli, tmp_path, flags, cause):
    code, _, err = cli("sweep", "--env", "CartPole-v1", "--run", "sweep", *flags)
    assert code == 2
    assert cause in err
    assert not (tmp_path / "sweep").exists()
