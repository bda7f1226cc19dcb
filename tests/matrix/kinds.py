"""The kinds of env: one row of the matrix each. To test another kind through every path, add it here."""

from dataclasses import dataclass, field
from statistics import fmean

from tests.matrix import scripted

UNROLL = 24


@dataclass(frozen=True)
class Kind:
    names: list[str]  # In `scripted`, one for each task.
    columns: int = 4  # `fleet.envs`
    seats: int = 1  # Its sub-envs or agents.
    settings: dict = field(default_factory=dict)
    is_masked: bool = False
    is_nested: bool = False
    is_game: bool = False
    takes_turns: bool = False
    is_varied: bool = False  # It shows a grid, a text and a sequence too.

    @property
    def tasks(self):
        return [f"{scripted.__name__}:{name}" for name in self.names]

    @property
    def is_recurrent(self):
        return self.settings.get("model", {}).get("core", "none") != "none"

    def agent(self, seat):
        if self.takes_turns:
            return scripted.Turns.possible_agents[seat]
        return scripted.Game.possible_agents[seat] if self.is_game else None

    def task_score(self, task):
        return fmean(scripted.scripted_score(task, seat) for seat in range(self.seats))

    @property
    def score(self):
        return fmean(self.task_score(task) for task in range(len(self.names)))

    def length(self, at):
        return scripted.scripted_length(at.seat, at.episode, self.is_game)

    def reward_before(self, at):
        """The reward that comes with this observation."""
        return scripted.scripted_reward(at._replace(t=at.t - 1), self.length(at)) if at.t else 0.0

    def observation(self, at):
        if self.is_varied:
            return scripted.as_varied(at)
        return scripted.as_nested(at) if self.is_nested else scripted.as_vector(at)

    def mask(self, at):
        return scripted.legal_options(at) if self.is_masked else None


def _mode(mode):
    return {"env_args": {"mode": mode}}


_WRAPPERS = [f"{scripted.__name__}:Doubled", f"{scripted.__name__}:Restored"]
_OPPONENT = {"opponent": f"{scripted.__name__}:opponent"}
_LSTM = {"model": {"core": "lstm", "core_size": 8}, "optim": {"lstm_segment": 8}}

_OWN_MODULES = {
    "model": {"encoder": f"{scripted.__name__}:Encoder", "core": "examples.my_core:GRU"},
    "optim": {"lstm_segment": 8},
}

KINDS = {
    "plain": Kind(["Player"]),
    "wrapped": Kind(["Disguised"], settings={"env_wrapper": _WRAPPERS}),
    "next-step": Kind(["vector"], seats=4, settings=_mode("NextStep")),
    "same-step": Kind(["vector"], columns=8, seats=4, settings=_mode("SameStep")),
    "no-autoreset": Kind(["four_sub_envs"], columns=8, seats=4, settings=_mode("Disabled")),
    "pettingzoo": Kind(["Game"], columns=3, seats=3, is_masked=True, is_game=True),
    "turn-based": Kind(["Turns"], seats=4, settings=_OPPONENT, is_masked=True, takes_turns=True),
    "masked-lstm": Kind(["Masked"], settings=_LSTM, is_masked=True),
    "nested": Kind(["Nested"], is_nested=True),
    "varied": Kind(["Varied"], is_varied=True),
    "own-modules": Kind(["Varied"], settings=_OWN_MODULES, is_varied=True),
    "tasks": Kind(["Player", "Task1", "Task2"], columns=3),
    "more-tasks-than-envs": Kind(["Player", "Task1", "Task2", "Task3", "Task4"], columns=2),
}

# Kinds that would be misread, with a word that their refusal must hold.
REFUSED_KINDS = {
    "unstated-mode": (Kind(["Unstated"], seats=4), "autoreset_mode"),
    "graph": (Kind(["Mapped"]), "--env-ignore map"),
}
