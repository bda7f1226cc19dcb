"""Reads identities and actions back from the rows of an unroll."""

import numpy as np

from tests.matrix.scripted import Identity


def identity_input(kind):
    return "who" if kind.is_nested or kind.is_varied else "observation"


def identity_at(kind, unroll, t, column):
    return Identity(*unroll.observation[identity_input(kind)][t, column].long().tolist())


def valid_places(unroll):
    """List the row and the column of each valid transition."""
    return unroll.valid.nonzero().tolist()


def shown_by_an_env(kind, unroll):
    """Tell the rows that an env showed from idle ones, by their content alone. Returns [T+1, B].

    An idle row holds zeros, or repeats the last observation of an episode that is over.
    """
    player, *_, t = unroll.observation[identity_input(kind)].unbind(-1)
    return (player > 0) & (~unroll.first | (t == 0))


def meaning_of(action, spec, kind):
    """Return what an env should be given for the agent's flat action: a number, or a number for each name."""
    if not kind.is_nested:
        return float(action) + 1
    # The spec says only which name each entry has. What its number means is worked out here.
    values = {part.name.split(".")[-1]: float(value) for part, value in zip(spec.action_parts, action, strict=True)}
    return {"left": values["left"] + 1, "right": values["right"] + 1, "reach": np.clip(1 + 2 * values["reach"], -1, 3)}


def plain(action):
    """Turn an action that an env was given, or a policy gave, into the form of `meaning_of`."""
    if isinstance(action, dict):
        return {name: plain(part) for name, part in action.items()}
    return float(np.asarray(action).item())
