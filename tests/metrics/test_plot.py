"""`impala plot`, on run folders that are written by hand."""

import csv
import json
import sys

import pytest


def write_run(folder, config, **logs):
    folder.mkdir()
    (folder / "config.toml").write_text(config)
    for name, records in logs.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))


@pytest.fixture
def plotted(cli, tmp_path):
    """Run the command, and return the rows of its CSV file."""

    def plotted(*arguments):
        code, _, err = cli("plot", *arguments, "--csv", "curves.csv")
        assert code == 0, err
        with (tmp_path / "curves.csv").open() as file:
            return list(csv.DictReader(file))

    return plotted


def test_seeds_are_taken_together_and_text_stays_text(plotted, tmp_path):
    for name, env, seed, last in [("a", "=$x^", 1, 10), ("b", "=$x^", 2, 30), ("c", "other", 1, 5)]:
        points = [(0, None), (100, 0), (200, last)]
        metrics = [{"frames": frames, "seconds": frames / 10, "score": score} for frames, score in points]
        write_run(tmp_path / name, f'env = "{env}"\nalgo = "ppo"\nseed = {seed}', metrics=metrics)
        with (tmp_path / name / "metrics.jsonl").open("a") as file:
            file.write('{"fr')  # A line that is being written.

    rows = plotted("a", "b", "c", "--x", "seconds", "--out", "curves.png")
    last_rows = {row["label"]: list(row.values())[1:] for row in rows}
    assert last_rows == {"'=$x^ ppo": ["20", "20", "10", "30", "2"], "other ppo": ["20", "5", "5", "5", "1"]}
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")


def test_a_label_has_what_differs_within_an_env_and_no_secret(plotted, tmp_path):
    configs = {
        "a": 'env = "One"\noptim.lr = 1\nenv_args.api_key = "hunter2"',
        "b": 'env = "One"\noptim.lr = 2\nenv_args.api_key = "swordfish"',
        "c": 'env = "Two"\noptim.lr = 3',
    }
    for name, config in configs.items():
        write_run(tmp_path / name, f'algo = "ppo"\n{config}', metrics=[{"frames": 1, "score": 1}])
    labels = {row["label"] for row in plotted(*configs)}
    assert labels == {"One ppo optim.lr=1", "One ppo optim.lr=2", "Two ppo"}


def test_every_episode_counts_and_any_metric_can_be_drawn(cli, plotted, tmp_path):
    metrics = [{"frames": 0, "score": None}, {"frames": 10, "entropy": 0.7}, {"frames": 90, "entropy": 0.3}]
    write_run(tmp_path / "run", "", metrics=metrics)
    scores = [100 * (frames % 2) + 50 * (frames >= 5000) for frames in range(10_000)]
    lines = [json.dumps({"frames": frames, "score": score}) for frames, score in enumerate(scores)]
    (tmp_path / "run/episodes.jsonl").write_text("\n\n".join(lines) + "\n", encoding="utf-8-sig")

    means = [float(row["mean"]) for row in plotted("run")]
    assert means[:95] == pytest.approx([50] * 95)
    assert means[105:] == pytest.approx([100] * 95)
    entropies = [float(row["mean"]) for row in plotted("run", "--y", "entropy")]
    assert (entropies[0], entropies[-1]) == (0.7, 0.3)
    assert "did you mean entropy" in cli("plot", "run", "--y", "entrpy")[2]


def test_bad_input_is_named(cli, tmp_path):
    write_run(tmp_path / "run", "", episodes=[{"frames": 1, "score": 1}])
    assert "name a .png" in cli("plot", "run", "--out", "curves.doc")[2]
    assert "cannot write" in cli("plot", "run", "--csv", "run")[2]
    assert "config.toml" in cli("plot", "nowhere")[2]

    (tmp_path / "run/episodes.jsonl").write_text('{"frames": 1, "score": 1}\n\n{"frames": 2, "score": 1}\noops\n')
    code, _, err = cli("plot", "run")
    assert code == 2
    assert "line 4 of run/episodes.jsonl" in err


def test_without_matplotlib_it_names_the_extra_before_any_work(cli, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    code, _, err = cli("plot", "run")
    assert code == 2
    assert "[plot]" in err
    assert not list(tmp_path.iterdir())
