"""What `impala actor` runs: several actor processes, and one link to the learner, which it makes again when it is lost.

A host never imports torch or an env. So it is small, and goes on showing signs of life whatever an env does.
"""

import itertools
import logging
import secrets
import time
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from impala.actor.channel import SharedWeights
from impala.actor.process import ActorProcess
from impala.actor.relay import Relay
from impala.actor.restarts import CLOSING_SECONDS
from impala.errors import RunError, UsageError
from impala.system import timeouts
from impala.system.text import safe_name
from impala.wire.address import Address
from impala.wire.client import Link, LinkLost
from impala.wire.messages import Goodbye, Hello, Redirect

log = logging.getLogger(__name__)

_LAST_STEP_SECONDS = 2.0  # For an actor to end its step and start closing its envs.
_TICK = 0.1  # Seconds.
_FIRST_TIMEOUT = 10.0  # Seconds of silence that end a connection, until a learner sets another time-out.
_MAX_REJECTIONS = 3  # In a row. One alone could come from a learner that was just then stopping.


class HostOptions(NamedTuple):
    address: Address
    token: str | None
    name: str
    actors: int
    patience: float  # Seconds without a learner before it gives up.


def supervised_command(learner: Address, actors: int, name: str) -> list[str]:
    """Return the arguments of an `impala actor` that never gives up, because it ends with its parent."""
    return ["impala", "actor", f"--connect={learner}", f"--procs={actors}", f"--name={name}", "--patience=1000d"]


class Host:
    def __init__(self, options: HostOptions, is_interrupted: Callable[[], bool]) -> None:
        self._options = options
        self._is_interrupted = is_interrupted
        self._id = secrets.token_hex(8)
        self._shared = SharedWeights()
        self._actors = [ActorProcess(index, self._shared) for index in range(options.actors)]
        self._names: list[str] = []  # What the last learner called its actors.
        self._timeout = _FIRST_TIMEOUT
        self._heard_at = time.monotonic()
        self._rejections: Counter[Address] = Counter()  # In a row, for each of the addresses that the name has.
        self._logged_reason = ""  # Why it is waiting, as it last said.

    def run(self) -> None:
        """Play until the run is over or a signal comes, reconnecting whenever the learner is lost."""
        try:
            self._keep_connected()
        finally:
            self._stop_actors()

    def _keep_connected(self) -> None:
        for attempt in itertools.count():
            # It looks the name up anew and tries each address in turn: the learner may have moved, or have only IPv6.
            found = self._options.address.resolve()
            target = found[attempt % len(found)] if found else self._options.address
            try:
                if not found:
                    raise LinkLost("the name is unknown; check --connect")
                self._play_at(target)
                return
            except LinkLost as lost:
                self._note_loss(target, lost)
            time.sleep(timeouts.RECONNECT_AFTER)
            if self._is_interrupted():
                return

    def _play_at(self, target: Address) -> None:
        """Play for the learner there, or for the one to which it redirects this host."""
        redirect = self._connect(target)
        if redirect is None:
            return
        other = Address(redirect.host or target.host, redirect.port)
        try:
            self._connect(other)
        except LinkLost as lost:  # The next attempt asks the first learner again.
            raise LinkLost(f"it sent this actor on to {other}, and {lost}") from None

    def _note_loss(self, target: Address, lost: LinkLost) -> None:
        """Raise an error if there is no use in trying again, and otherwise say why it is waiting."""
        options = self._options
        if lost.rejected:
            self._rejections[target] += 1
        else:
            self._rejections[target] = 0
        if self._rejections[target] == _MAX_REJECTIONS:
            raise UsageError(f"the learner at {options.address} refused this actor: {self._why_rejected()}") from None
        if time.monotonic() - self._heard_at > options.patience:
            raise RunError(f"no learner at {options.address} for {options.patience:g} s: {lost}") from None

        reason = str(lost)
        if reason != self._logged_reason and not lost.rejected:
            log.info("waiting for a learner at %s: %s", options.address, reason)
            self._logged_reason = reason

    def _why_rejected(self) -> str:
        if self._options.token is None:
            return "it needs a token; leave out --insecure, and check --token-file"
        return (
            "its token differs, or it has none; check --token-file. "
            "If the learner has --insecure, give that here too. If it is of an older release, upgrade it"
        )

    def _connect(self, address: Address) -> Redirect | None:
        """Use one connection to its end. Return None if the run is over or a signal has come, or raise LinkLost."""
        link = Link(address, self._options.token)
        relay = Relay(link, self._options.address, self._id, self._actors, self._shared)
        linger = 0.0
        try:
            name = safe_name(self._options.name)
            link.send(Hello(host=self._id, name=name, actors=len(self._actors), had_names=self._names))
            redirect = self._exchange(link, relay)
            if relay.welcome and not relay.run_is_over:
                link.send(Goodbye())
                linger = 0.5
            return redirect
        except (UsageError, RunError):
            linger = 1.0  # The learner should hear why this host leaves.
            raise
        finally:
            link.close(linger)
            if relay.welcome:
                self._names = relay.welcome.names
                self._timeout = relay.welcome.timeout
                self._logged_reason = ""

    def _exchange(self, link: Link, relay: Relay) -> Redirect | None:
        connected_at = time.monotonic()
        while not self._is_interrupted():
            for message, payload in link.receive():
                self._heard_at = time.monotonic()
                if isinstance(message, Redirect):
                    return message
                relay.from_learner(message, payload)
                if relay.run_is_over:
                    return None

            now = time.monotonic()
            relay.from_actors(now)
            timeout = relay.welcome.timeout if relay.welcome else self._timeout
            if now - max(connected_at, self._heard_at) > min(timeout, self._options.patience):
                raise LinkLost("it does not answer; check the address and any firewall")
            descriptors = [descriptor for actor in self._actors for descriptor in actor.descriptors]
            link.wait(descriptors, _TICK)
        return None

    def _stop_actors(self) -> None:
        self._shared.end()
        for actor in self._actors:
            actor.dismiss()
        began = time.monotonic()
        for actor in self._actors:
            actor.wait(began + _LAST_STEP_SECONDS - time.monotonic())
            if self._shared.is_closing(actor.index):
                actor.stop(grace=began + CLOSING_SECONDS - time.monotonic())
            else:
                actor.stop()
