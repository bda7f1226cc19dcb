"""Who and what the learner lets in."""

import socket
import stat
import time

import msgpack
import psutil
import pytest
import zmq
import zstandard

from impala.metrics.tensorboard import MAX_NAMED_ACTORS
from impala.system.machine import allow_descriptors
from impala.wire import messages
from impala.wire.client import LinkLost
from impala.wire.keys import derive_keys
from tests.builders import Rig, charts, played, toy
from tests.end_to_end.harness import FEW, LIGHT, ROOT, TOKEN, Puppet, free_port, until
from tests.fleet.flaky_envs import SECRET

HELLO = messages.Hello(host="raw", name="raw", actors=1)


def reply_to(address, frames, token=TOKEN, client_token=None, seconds=30.0):
    """Send raw frames, knowing the learner's public key, and return the message that answers them, if any."""
    with zmq.Context() as context, context.socket(zmq.DEALER) as dealer:
        dealer.linger = 0
        dealer.curve_serverkey = derive_keys(token, "learner").public
        dealer.curve_publickey, dealer.curve_secretkey = derive_keys(client_token or token, "actor")
        dealer.connect(f"tcp://{address}")
        dealer.send_multipart(frames)
        if not dealer.poll(int(seconds * 1000)):
            return None
        return messages.decode(dealer.recv_multipart()[0])


def is_stored(text, run):
    return any(text.encode() in file.read_bytes() for file in run.path.rglob("*") if file.is_file())


def test_on_loopback_too_nobody_without_the_users_token_gets_in(learner, actor, run, address, tmp_path):
    teacher = learner(*LIGHT, IMPALA_TOKEN="", XDG_CONFIG_HOME=str(tmp_path / "mine"))
    teacher.says("listening")
    token = (tmp_path / "mine/impala/token").read_text().strip()

    by_name = address.replace("127.0.0.1", "localhost")  # It may have a second address, where nothing listens.
    strangers = [
        actor("another user", IMPALA_TOKEN="", XDG_CONFIG_HOME=str(tmp_path / "theirs")),
        actor("no token", "--insecure"),
        actor("wrong token", "--connect", by_name),
    ]
    for stranger in strangers:
        assert stranger.wait() == 2
        assert address[-6:] in stranger.log
        assert "--token-file" in stranger.log
    assert reply_to(address, [messages.encode(HELLO), b""], token, client_token="another", seconds=0.5) is None
    with pytest.raises(LinkLost):
        Puppet(address, token=None).expect(messages.Welcome)

    status = run.next_report()
    assert status["refused"]["connection"] >= 4
    assert status["actors"] == []
    assert status["bytes_sent"] == 0
    assert token not in teacher.log
    assert not is_stored(token, run)


def test_an_actor_tells_nothing_to_a_learner_without_the_token(actor, address):
    with zmq.Context() as context, context.socket(zmq.ROUTER) as router:
        router.linger = 0
        router.bind(f"tcp://{address}")
        player = actor("a", IMPALA_TOKEN="")
        until(lambda: router.poll(0) or player.poll() is not None)
        assert not router.poll(0)
    assert player.wait() == 2
    assert "--insecure" in player.log
    assert "upgrade" in player.log


def test_an_actor_that_is_refused_for_its_protocol_shows_why_and_offers_no_other(actor, address):
    refusal = messages.Refusal(text="the actor speaks protocol 3 and the learner 2; upgrade the older", remedy="leave")
    with zmq.Context() as context, context.socket(zmq.ROUTER) as router:
        router.linger = 1000
        router.rcvtimeo = 60_000
        router.bind(f"tcp://{address}")
        player = actor("a", "--insecure")
        peer, _, _ = router.recv_multipart()
        router.send_multipart([peer, messages.encode(refusal), b""])
        assert player.wait() == 2
        assert refusal.text in player.log
        assert not router.poll(0)


def test_bad_messages_are_refused_counted_and_explained_while_training_goes_on(learner, actor, run, address):
    teacher = learner(*LIGHT, "--fleet.target-lag", 8)
    actor("good")
    run.rises()

    old_hello = msgpack.packb(HELLO.model_dump() | {"protocol": 2})
    refusal = reply_to(address, [old_hello, b""])
    assert refusal.remedy == "leave"
    assert "upgrade impala-rl on the actor's machine" in refusal.text

    hello = messages.encode(HELLO)
    assert "msgpack" in reply_to(address, [b"\xc1junk", b""]).text
    assert "2 frames" in reply_to(address, [hello, *[b"x"] * 500]).text
    assert "over the limit" in reply_to(address, [hello, bytes(400_000)]).text
    assert reply_to(address, [messages.encode(messages.Fetch(host="raw")), b""]).remedy == "rejoin"
    assert reply_to(address, [hello, bytes(10**7)], seconds=1) is None
    with socket.create_connection(("127.0.0.1", int(address.split(":")[1]))) as raw:
        raw.sendall(b"GET / HTTP/1.1\r\n\r\n" * 10)

    puppet = Puppet(address)
    puppet.expect(messages.Welcome)
    delivery = messages.Delivery(actor=0, ticket=puppet.ask_for_work().ticket, version=0.0, signature="other")
    puppet.link.send(delivery, zstandard.compress(bytes(10**7)))
    refusal, _ = puppet.expect(messages.Refusal)
    assert "shapes" in refusal.text
    for _ in range(300):
        puppet.link.send(delivery)
    until(lambda: run.status["refused"].get("ungranted") == 300)
    puppet.link.close()

    refused = run.status["refused"]
    assert refused.pop("connection") >= 2
    assert refused == {"protocol": 1, "malformed": 2, "oversized": 1, "unexpected": 1, "shapes": 1, "ungranted": 300}
    assert teacher.log.count("not asked for") <= 6
    assert run.rises()


def test_actors_whose_env_is_missing_or_differs_are_refused_by_name(learner, actor, run, tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/my_env.py").write_text("from tests.toy_envs import Faulty")
    has_the_env = {"PYTHONPATH": f"{tmp_path / 'mine'}:{ROOT}"}
    teacher = learner("--env", "my_env:Faulty", *FEW, **has_the_env)
    lacking = actor("lacking")
    differing = actor("differing", TOY_FAULT="spaces", **has_the_env)

    assert lacking.wait() == 2
    assert "cannot import 'my_env'" in lacking.log
    assert differing.wait() == 2
    assert "5" in differing.log.partition("cannot play this run")[2]
    teacher.says("refused lacking")
    teacher.says("refused differing")
    status = run.next_report()
    assert (status["state"], status["frames"], status["refused"]["unfit"]) == ("running", 0, 2)


@pytest.mark.extended
def test_a_secret_reaches_the_actors_env_and_no_log(learner, actor, run, tmp_path):
    (tmp_path / "faults").write_text("raise")
    env = ["--env", "tests.fleet.flaky_envs:Locked", "--env-arg", "faults=faults", "--env-arg", f"api_key={SECRET}"]
    insecure = learner(*env, "--insecure")
    assert insecure.wait() == 2
    assert "'api_key' holds a secret" in insecure.log
    assert not run.path.exists()

    teacher = learner(*env, *FEW, "--frames", 100)
    player = actor("a")
    assert (teacher.wait(), player.wait()) == (0, 0)
    for command in (teacher, player):
        assert "the key <secret> has expired" in command.log
    assert SECRET not in insecure.log + teacher.log + player.log
    assert not is_stored(SECRET, run)


def test_a_learner_beyond_loopback_makes_a_token_and_prints_the_line_to_run(learner, actor, run, tmp_path):
    port = free_port()
    teacher = learner(*LIGHT, "--listen", f"0.0.0.0:{port}", IMPALA_TOKEN="", XDG_CONFIG_HOME=str(tmp_path))
    teacher.says(f"impala actor --connect {socket.gethostname()}:{port} --token-file impala.token")
    made = tmp_path / "impala/token"
    assert stat.S_IMODE(made.stat().st_mode) == 0o600
    assert made.read_text().strip() not in teacher.log

    as_windows_saves_it = made.read_text().replace("\n", "\r\n").encode("utf-16")
    (tmp_path / "impala.token").write_bytes(as_windows_saves_it)
    actor("../é [red]\x1b[2J", "--connect", f"localhost:{port}", "--token-file", "impala.token")
    name = "_é__red___2J"
    run.hears_from(name)
    until(lambda: f"actors/{name}/score" in charts(run.path))
    assert "\x1b" not in teacher.log


def test_ipv6_and_a_port_or_folder_in_use(learner, actor, tmp_path):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this machine has no IPv6 loopback")
    address = f"[::1]:{free_port()}"
    player = actor("six", "--connect", address, "--token-file", "shared.token")
    learner(*LIGHT, "--listen", address, "--token-file", "shared.token")
    player.says(f"joined the learner at {address}")
    player.terminate()

    same_port = learner(*LIGHT, "--listen", address, "--run", "other")
    same_folder = learner(*LIGHT)
    assert same_port.wait() == 2
    assert address in same_port.log
    assert "another port" in same_port.log
    assert not (tmp_path / "other").exists()
    assert same_folder.wait() == 2
    assert "another learner" in same_folder.log


def test_a_closed_port_is_named_with_the_likely_fix(actor, address):
    player = actor("a", "--patience", "1s")
    assert player.wait() == 1
    assert address in player.log
    assert "nothing listens there" in player.log


def test_an_actor_that_joins_an_idle_learner_gets_weights_at_once_and_only_once(learner, run, address):
    learner(*LIGHT).says("listening")
    puppet = Puppet(address)
    puppet.expect(messages.Welcome)
    puppet.link.send(messages.Fetch(host=puppet.id))
    puppet.ask_for_work()
    weights, payload = puppet.expect(messages.Weights)
    puppet.link.send(messages.Fetch(host=puppet.id))
    assert weights.version == 0
    assert len(payload) < run.next_report()["bytes_sent"] < 2 * len(payload)
    puppet.link.close()


@pytest.mark.extended
@pytest.mark.skipif(not psutil.LINUX, reason="only Linux can lower the limits of a process that is running")
def test_256_actors_that_keep_restarting_leave_the_learner_bounded(learner, run, address):
    allow_descriptors(8192)  # For the puppets.
    fleet = ["--fleet.envs", 1, "--fleet.batch", 32, "--fleet.target-lag", 32, "--fleet.timeout", 60]
    teacher = learner("--env", toy("Counter"), *fleet)
    run.next_report()
    teacher.rlimit(psutil.RLIMIT_NOFILE, (1024, 1024))
    rig = Rig(toy("Counter"), fleet={"envs": 1, "unroll": 32})
    payload = rig.codec.encode(played(rig.actor))
    threads = teacher.num_threads()
    descriptors = teacher.num_fds()

    def deliver_and_fail(name):
        puppet = Puppet(address, name)
        puppet.expect(messages.Welcome)
        ticket = puppet.ask_for_work().ticket
        puppet.link.send(messages.Delivery(actor=0, ticket=ticket, version=0.0, signature=rig.codec.signature), payload)
        puppet.link.send(messages.Failure(actor=0, text="restarting", verdict="restarting"))
        return puppet

    for _ in range(2):
        puppets = [deliver_and_fail(f"p{number:03}") for number in range(256)]
        assert teacher.num_fds() <= descriptors + 2 * 256 + 8
        time.sleep(0.2)
        for puppet in puppets:
            puppet.link.close()
        until(lambda: teacher.num_fds() <= descriptors + 4)

    assert len(run.next_report()["actors"]) == 256
    assert teacher.num_threads() <= threads + 5  # Up to four decoders start when they are first needed.
    until(lambda: len(list(run.path.glob("tensorboard/actors/*"))) == 256)
    score_charts = [tag for tag in charts(run.path) if tag.startswith("actors/") and tag.endswith("/score")]
    assert len(score_charts) == MAX_NAMED_ACTORS
