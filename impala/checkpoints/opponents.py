"""Finds the pool that a config's `opponent` calls for."""

from impala.checkpoints.format import agent_tensors, find_checkpoint
from impala.checkpoints.trust import POLICY_SETTINGS, Consent
from impala.config.schema import Config, opponent_kind
from impala.errors import UsageError
from impala.opponents.pool import Architecture, Member, Pool, pack_weights
from impala.spec import EnvSpec
from impala.stats import FIXED
from impala.system.text import user_path


def find_pool(config: Config, spec: EnvSpec, stored: Pool | None, consent: Consent) -> Pool | None:
    """Return the stored pool if it is for this opponent, and otherwise a new one. Some opponents need none.

    Another run's policy is copied into the pool, so it stays the same opponent if that run goes on or is deleted.
    """
    kind = opponent_kind(config.opponent)
    sources = {member.source for member in stored.members} if stored else set()
    if kind == "pool":
        return stored if sources == {""} else Pool()
    if kind == "run":
        return stored if sources == {config.opponent} else Pool(members=(_read_member(config, spec, consent),))
    return None


def _read_member(config: Config, spec: EnvSpec, consent: Consent) -> Member:
    path = user_path(config.opponent)
    try:
        checkpoint = find_checkpoint(path, consent)
    except UsageError as error:
        raise UsageError(f"{error}\nan opponent is pool, self, random, a run or module:name") from None
    model = checkpoint.config.model
    consent.check(path, {"model": model.model_dump()}, POLICY_SETTINGS)  # Its env is never built.

    theirs = checkpoint.spec
    differences = theirs.observation_space.differences(spec.observation_space, "observation")
    differences += theirs.action_space.differences(spec.action_space, "action")
    if differences:
        raise UsageError(
            f"the opponent {path} was trained on {checkpoint.config.env}, which differs from {config.env} in "
            f"{'; '.join(differences)}"
        )
    return Member(
        number=FIXED,
        weights=pack_weights(agent_tensors(checkpoint)),
        architecture=Architecture(model=model, spec=theirs, epsilon_greedy=checkpoint.state.roles.epsilon_greedy),
        source=config.opponent,
    )
