"""PettingZoo's parallel envs."""

import pytest

from impala.envs.factory import check_env, make_envs
from impala.errors import UsageError
from tests.builders import Rig
from tests.cue_envs import Party
from tests.envs.builders import config_of, envs_of, spec_of


def test_an_agents_column_is_real_from_its_first_observation_to_its_last():
    envs = envs_of(Party)
    assert envs.spec.agents == ("stays", "leaves", "joins")
    step = envs.reset()
    rows = []
    for _ in range(8):
        rows.append(step.real.tolist())
        step = envs.step(step.observation["observation"][:, 0].copy())
    stays, leaves, joins = zip(*rows, strict=True)
    assert stays == (1, 1, 1, 1, 1, 1, 1, 1)
    assert leaves == (1, 1, 1, 0, 0, 0, 0, 1)
    assert joins == (0, 0, 1, 1, 1, 1, 1, 0)


def test_agents_keep_their_columns_when_another_process_lists_them_in_another_order():
    class Reordered(Party):
        possible_agents = ["joins", "stays", "leaves"]

    spec = spec_of(Party)
    config = config_of(Reordered)
    assert check_env(config, spec).agents == spec.agents
    envs = make_envs(config, spec, 6, seed=0)
    assert envs.reset().real.tolist() == [True, True, False] * 2
    assert envs.env_of_column.tolist() == [0, 0, 0, 1, 1, 1]


def test_an_actor_with_other_agents_is_refused():
    class Renamed(Party):
        possible_agents = ["stays", "leaves", "visits"]

    with pytest.raises(UsageError, match=r"agents: .*joins.* versus .*visits"):
        make_envs(config_of(Renamed), spec_of(Party), 3, seed=0)


def test_an_mpe_task_plays():
    rig = Rig("mpe2.simple_spread_v4:parallel_env", fleet={"unroll": 26})
    for episodes in rig.episodes(rig.unroll()):
        assert [length for _, length in episodes] == [25]


def test_agents_that_cannot_share_a_policy_are_refused():
    with pytest.raises(UsageError, match=r"adversary_0 differs from agent_0 in .*\(8,\).* versus .*\(10,\)"):
        spec_of("mpe2.simple_adversary_v3:parallel_env")
