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
from tests.end_to_end.harness import FEW, LIGHT, TOKEN, Puppet, free_port, until

HELLO = messages.Hello(host="raw", name="raw", actors=1)


def reply_to(address, frames, client_token=TOKEN, seconds=10.0):
    """Send raw frames, knowing the learner's public key, and return the message that answers them, if any."""
    with zmq.Context() as context, context.socket(zmq.DEALER) as dealer:
        dealer.linger = 0
        dealer.curve_serverkey = derive_keys(TOKEN, "learner").public
        dealer.curve_publickey, dealer.curve_secretkey = derive_keys(client_token, "actor")
        dealer.connect(f"tcp://{address}")
        dealer.send_multipart(frames)
        return messages.decode(dealer.recv_multipart()[0]) if dealer.poll(int(seconds * 1000)) else None


def test_without_the_token_nobody_feeds_the_learner_or_gets_weights(learner, actor, run, address):
    teacher = learner(*LIGHT)
    teacher.says("listening")
    strangers = [actor("wrong", IMPALA_TOKEN="some-other-token-entirely"), actor("none", IMPALA_TOKEN="")]
    # A name that may have a second address, where nothing listens.
    strangers.append(actor("named", "--connect", address.replace("127.0.0.1", "localhost"), IMPALA_TOKEN="x" * 16))
    for stranger in strangers:
        assert stranger.wait() == 2 and address[-6:] in stranger.log and "--token-file" in stranger.log
    assert reply_to(address, [messages.encode(HELLO), b""], client_token="another", seconds=1) is None
    with pytest.raises(LinkLost):
        Puppet(address, token=None).expect(messages.Welcome)

    status = run.next_report()
    assert status["refused"]["connection"] >= 4 and (status["actors"], status["bytes_sent"]) == ([], 0)
    assert TOKEN not in teacher.log and not any(TOKEN.encode() in f.read_bytes() for f in run.path.rglob("*.*"))


def test_bad_messages_are_refused_counted_and_explained_while_training_goes_on(learner, actor, run, address):
    teacher = learner(*LIGHT, "--fleet.target-lag", 8)
    actor("good")
    run.rises()

    def counted(cause, frames, words):
        before = run.next_report()["refused"].get(cause, 0)
        reply = reply_to(address, frames, seconds=10 if words else 1)
        assert words in reply.text if words else reply is None
        return until(lambda: run.status["refused"].get(cause, 0) > before)

    hello = messages.encode(HELLO)
    assert "protocol 99" in reply_to(address, [msgpack.packb(HELLO.model_dump() | {"protocol": 99}), b""]).text
    assert "msgpack" in reply_to(address, [b"\xc1junk", b""]).text
    assert "2 frames" in reply_to(address, [hello, *[b"x"] * 500]).text
    assert "over the limit" in reply_to(address, [hello, bytes(400_000)]).text
    assert reply_to(address, [messages.encode(messages.Fetch(host="raw")), b""]).remedy == "rejoin"
    assert counted("connection", [hello, bytes(10**7)], words="")
    with socket.create_connection(("127.0.0.1", int(address.split(":")[1]))) as raw:
        raw.sendall(b"GET / HTTP/1.1\r\n\r\n" * 10)

    puppet = Puppet(address)
    puppet.expect(messages.Welcome)
    delivery = messages.Delivery(actor=0, ticket=puppet.ask_for_work().ticket, version=0.0, signature="other")
    puppet.link.send(delivery, zstandard.compress(bytes(10**7)))
    assert "shapes" in puppet.expect(messages.Refusal)[0].text
    for _ in range(300):
        puppet.link.send(delivery)
    until(lambda: run.status["refused"].get("ungranted") == 300)
    puppet.link.close()

    expected = {"protocol": 1, "malformed": 2, "oversized": 1, "unexpected": 1, "shapes": 1}
    assert expected.items() <= run.status["refused"].items() and run.status["refused"]["connection"] >= 2
    assert teacher.log.count("not asked for") <= 6
    assert run.rises()


def test_actors_with_a_bad_env_are_refused_by_name(learner, actor, run, tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/my_env.py").write_text("from tests.toy_envs import Faulty")
    has_it = {"PYTHONPATH": f"{tmp_path / 'mine'}:{__file__.removesuffix('/tests/end_to_end/test_admission.py')}"}
    teacher = learner("--env", "my_env:Faulty", "--env-arg", "delay=0.002", *FEW, **has_it)
    actor("good", **has_it)
    run.rises()
    lacking, differing = actor("lacking"), actor("differing", TOY_FAULT="spaces", **has_it)
    poisoned = actor("poisoned", TOY_FAULT="nan", **has_it)

    assert lacking.wait() == 2 and "cannot import 'my_env'" in lacking.log
    assert differing.wait() == 2 and "5 actions" in differing.log
    for words in ("refused lacking", "refused differing", "an unroll of poisoned: its reward is NaN"):
        teacher.says(words)
    assert poisoned.wait() == 1 and "20 unrolls in a row" in poisoned.log
    assert run.rises() and run.actor("poisoned")["restarts"] == 3
    assert {line["actor"] for line in run.episodes} == {"good"}


def test_a_learner_beyond_loopback_makes_a_token_and_prints_the_line_to_run(learner, actor, run, tmp_path):
    port = free_port()
    teacher = learner(*LIGHT, "--listen", f"0.0.0.0:{port}", IMPALA_TOKEN="", XDG_CONFIG_HOME=str(tmp_path))
    teacher.says(f"impala actor --connect {socket.gethostname()}:{port} --token-file impala.token")
    made = tmp_path / "impala/token"
    assert stat.S_IMODE(made.stat().st_mode) == 0o600 and made.read_text().strip() not in teacher.log

    (tmp_path / "impala.token").write_bytes(made.read_text().replace("\n", "\r\n").encode("utf-16"))
    actor("../é [red]\x1b[2J", "--connect", f"localhost:{port}", "--token-file", "impala.token")
    name = "_é__red___2J"
    run.hears_from(name)
    assert until(lambda: f"actors/{name}/score" in charts(run.path)) and "\x1b" not in teacher.log


def test_ipv6_and_a_port_or_folder_in_use(learner, actor, run, tmp_path):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this machine has no IPv6 loopback")
    address = f"[::1]:{free_port()}"
    player = actor("six", "--connect", address, "--token-file", "shared.token")
    learner(*LIGHT, "--listen", address, "--token-file", "shared.token")
    run.hears_from("six")
    assert address in player.log

    same_port, same_folder = learner(*LIGHT, "--listen", address, "--run", "other"), learner(*LIGHT)
    assert same_port.wait() == 2 and address in same_port.log and "another port" in same_port.log
    assert same_folder.wait() == 2 and "another learner" in same_folder.log
    assert not (tmp_path / "other").exists()


def test_an_actor_that_is_refused_for_its_protocol_offers_each_earlier_one(actor, address):
    offered = []
    with zmq.Context() as context, context.socket(zmq.ROUTER) as router:
        router.linger, router.rcvtimeo = 1000, 30_000
        router.bind(f"tcp://{address}")
        player = actor("a", IMPALA_TOKEN="")
        while len(offered) < 2:
            peer, header, _ = router.recv_multipart()
            offered.append(messages.decode(header).protocol)
            refusal = messages.Refusal(text="the actor speaks protocol 2 and the learner 1", remedy="leave")
            router.send_multipart([peer, messages.encode(refusal), b""])
        assert offered == [2, 1] and player.wait() == 2 and "protocol" in player.log


def test_a_closed_port_is_named_with_the_likely_fix(actor, address):
    player = actor("a", "--patience", "2s")
    assert player.wait() == 1 and address in player.log and "nothing listens there" in player.log


def test_an_actor_that_joins_an_idle_learner_gets_weights_at_once_and_only_once(learner, run, address):
    learner(*LIGHT).says("listening")
    puppet = Puppet(address)
    puppet.expect(messages.Welcome)
    puppet.link.send(messages.Fetch(host=puppet.id))
    puppet.ask_for_work()
    weights, payload = puppet.expect(messages.Weights)
    puppet.link.send(messages.Fetch(host=puppet.id))
    assert weights.version == 0 and len(payload) < run.next_report()["bytes_sent"] < 2 * len(payload)
    puppet.link.close()


def test_256_actors_restarting_five_times_leave_the_learner_bounded(learner, run, address):
    allow_descriptors(8192)  # For the puppets.
    teacher = learner("--env", toy("Counter"), "--fleet.envs", 1, "--fleet.target-lag", 32, "--fleet.timeout", 60)
    run.next_report()
    teacher.rlimit(psutil.RLIMIT_NOFILE, (1024, 1024))
    rig = Rig(toy("Counter"), fleet={"envs": 1, "unroll": 32})
    payload = rig.codec.encode(played(rig.actor))
    threads, descriptors = teacher.num_threads(), teacher.num_fds()

    for _ in range(6):
        puppets = []
        for number in range(256):
            puppets.append(puppet := Puppet(address, name=f"p{number:03}"))
            puppet.expect(messages.Welcome)
            ticket = puppet.ask_for_work().ticket
            puppet.link.send(
                messages.Delivery(actor=0, ticket=ticket, version=0.0, signature=rig.codec.signature), payload
            )
            puppet.link.send(messages.Failure(actor=0, text="restarting", verdict="restarting"))
        assert teacher.num_fds() <= descriptors + 2 * 256 + 8
        time.sleep(0.2)
        for puppet in puppets:
            puppet.link.close()
        until(lambda: teacher.num_fds() <= descriptors + 4)

    assert len(run.next_report()["actors"]) == 256
    assert teacher.num_threads() <= threads + 5  # Up to four decoders start when they are first needed.
    assert sum(tag.endswith("/score") and tag.startswith("actors/") for tag in charts(run.path)) == MAX_NAMED_ACTORS
    assert len(list(run.path.glob("tensorboard/actors/*"))) == 256
