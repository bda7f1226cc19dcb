"""Shorthand for building the real parts in tests."""

import json

import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from impala.actor.factory import make_actor
from impala.build.resolve import resolve
from impala.config.defaults import merge
from impala.learner.data.batcher import summarize
from impala.learner.data.buffer import stored
from impala.learner.learner import make_learner
from impala.stats import Progress
from impala.wire.tensors import weights_codec

# With these settings an actor's weights and arithmetic are exactly the learner's.
EXACT = {"model": {"precision": "fp32"}, "fleet": {"weights": "fp32", "envs": 3, "batch": 3}}


def toy(name):
    return f"tests.toy_envs:{name}"


def cue(name):
    return f"tests.cue_envs:{name}"


def played(actor):
    """Let an actor play one unroll, and return it."""
    list(actor.play())
    return actor.buffer


class Rig:
    """A learner, and an actor that holds its weights."""

    def __init__(self, env, device="cpu", **settings):
        self.config, self.spec, self.device = resolve(merge(EXACT, {"env": env, **settings}), device)
        self.learner = make_learner(self.config, self.spec, self.device)
        self.agent = self.learner.agent
        self.parts = make_actor(self.config, self.spec, seed=1)
        self.actor = self.parts.actor
        self.acting_agent = self.parts.agent
        self.envs = self.parts.envs
        self.codec = self.parts.codec
        self.send_weights()

    def close(self):
        self.parts.close()

    def send_weights(self):
        payload = weights_codec(self.config, self.agent).encode(self.learner.weights().tensors)
        self.parts.load_weights(payload)

    def unroll(self):
        """Play an unroll, and return it as the learner would receive it."""
        return self.codec.decode(self.codec.signature, self.codec.encode(played(self.actor)))

    def batch(self, unroll):
        return stored(unroll, self.spec, self.device)

    def update(self, unroll, frames=0):
        """Train on an unroll, and return the means of the metrics."""
        return self.learner.update(self.batch(unroll), Progress(frames=frames)).means()

    def first_step(self, unroll, frames=0):
        """Take only the first gradient step on an unroll, and return its metrics."""
        return self.learner.update(self.batch(unroll), Progress(frames=frames), lambda: True).means()

    def loss(self, unroll):
        return self.learner.step.loss(unroll)

    def minibatches(self, unroll):
        batch = self.batch(unroll)
        return [batch.buffer.gather(index) for index in self.learner.minibatches(batch)]

    def episodes(self, unroll):
        """For each env, list the score and length of the episodes that ended."""
        found = []
        for entry in summarize(unroll, range(unroll.width), self.spec):
            found.append([(episode.score, episode.length) for episode in entry.stats.episodes])
        return found

    def shake(self):
        """Give the agent weights under which its logits depend strongly on what it sees."""
        with torch.no_grad():
            self.agent.policy.linear.weight.normal_(0, 0.1, generator=torch.Generator().manual_seed(0))
        self.send_weights()


def lines(path):
    """Read the complete lines of a .jsonl file, which another process may be writing."""
    if not path.exists():
        return []
    complete = path.read_text().split("\n")[:-1]
    return [json.loads(line) for line in complete]


def charts(run, folder=""):
    """Read a run's scalars with TensorBoard's own loader, and with nothing purged."""
    events = EventAccumulator(str(run / "tensorboard" / folder), purge_orphaned_data=False).Reload()
    found = {}
    for tag in events.Tags()["scalars"]:
        found[tag] = [(point.step, point.value) for point in events.Scalars(tag)]
    return found
