"""Shorthand for making the real parts."""

import json

import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from impala.build.factories import make_actor, make_learner, weights_snapshot
from impala.build.resolve import resolve
from impala.config.defaults import merge
from impala.learner.data.batcher import summarize
from impala.learner.data.buffer import stored


def toy(name):
    return f"tests.toy_envs:{name}"


def cue(name):
    return f"tests.cue_envs:{name}"


def played(actor):
    list(actor.play())
    return actor.buffer


class Rig:
    """A trainer and an actor that holds its weights."""

    def __init__(self, env, device="cpu", **settings):
        exact = {"model": {"precision": "fp32"}, "fleet": {"weights": "fp32", "envs": 3, "batch": 3}}
        self.config, self.spec, self.device = resolve(merge(exact, {"env": env, **settings}), device)
        self.trainer = make_learner(self.config, self.spec, self.device)
        self.agent = self.trainer.agent
        self.actor, self.acting_agent, self.envs, self.codec, self.load_weights = make_actor(
            self.config, self.spec, seed=1
        )
        self.send_weights()

    def send_weights(self):
        self.load_weights(weights_snapshot(self.config, self.agent)()())

    def unroll(self):
        """Play an unroll, and return it as the learner would receive it."""
        return self.codec.decode(self.codec.signature, self.codec.encode(played(self.actor)))

    def steps(self, unroll, frames=0, lag=0):
        """Train on it, and yield the figures of each gradient step."""
        for _ in self.trainer.update(stored(unroll, self.spec, self.device), frames, lag):
            yield self.trainer.metrics()

    def loss(self, unroll):
        return self.trainer.step.loss(unroll, self.trainer.step.transitions(unroll))

    def minibatches(self, unroll):
        batch = stored(unroll, self.spec, self.device)
        return [batch.buffer.gather(picks) for picks in self.trainer.deal(batch)]

    def episodes(self, unroll):
        """List the score and length of those that ended, for each env."""
        entries = summarize(unroll, range(unroll.width), self.spec)
        return [[(score, length) for score, length, _ in entry.episodes] for entry in entries]

    def shake(self):
        """Give the agent weights under which its logits depend strongly on what it sees."""
        with torch.no_grad():
            self.agent.policy.linear.weight.normal_(0, 0.1, generator=torch.Generator().manual_seed(0))
        self.send_weights()


def lines(path):
    """Read the whole lines of a .jsonl file, which may be being written."""
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def charts(run, folder=""):
    """Read a run's scalars with TensorBoard's own loader, and with nothing purged."""
    events = EventAccumulator(str(run / "tensorboard" / folder), purge_orphaned_data=False).Reload()
    return {tag: [(point.step, point.value) for point in events.Scalars(tag)] for tag in events.Tags()["scalars"]}
