"""Protocol version 1, pinned: a keeper that is running now must serve every later release."""

import contextlib
import json
import os
import random
import socket
import struct

import pytest
from harness import ROOT, eventually

from gpuws._keeper import protocol, rendezvous
from gpuws._keeper.holdings import Holdings
from gpuws._memory.host import new_memfd

RECORDING = json.loads((ROOT / "tests/samples/keeper_v1.json").read_text())
HELLO = {"op": "hello", "versions": [1]}


class Wire:
    """A client written from the specification, sharing no code with gpuws's own."""

    def __init__(self, lab):
        self.socket = eventually(lambda: rendezvous.connect(str(lab.runtime_dir)))
        self.socket.settimeout(30)

    def send(self, message, descriptor=None):
        body = message if isinstance(message, bytes) else json.dumps(message).encode()
        frame = struct.pack(">IB", len(body), descriptor is not None) + body
        socket.send_fds(self.socket, [frame], [] if descriptor is None else [descriptor])

    def receive(self):
        """None once the keeper has hung up."""
        with contextlib.suppress(ConnectionResetError):
            header, descriptors, _, _ = socket.recv_fds(self.socket, 5, 1)
            for descriptor in descriptors:
                os.close(descriptor)
            if header:
                length, count = struct.unpack(">IB", header)
                assert count == len(descriptors)
                return json.loads(self.socket.recv(length, socket.MSG_WAITALL))
        return None

    def ask(self, message):
        self.send(message)
        answers = [self.receive()]
        while answers[-1] is not None and "done" not in answers[-1]:
            answers.append(self.receive())
        return answers


@pytest.fixture
def wire(lab):
    wires = []

    def connect(greet=True):
        if not wires:
            rendezvous.launch(str(lab.runtime_dir)).communicate()
        wires.append(Wire(lab))
        if greet:
            assert wires[-1].ask(HELLO)[0]["done"]["version"] == 1
        return wires[-1]

    yield connect
    for wire in wires:
        wire.socket.close()


def replay(wire, conversation):
    for step in conversation:
        if "contents" in step:
            descriptor = new_memfd()
            os.ftruncate(descriptor, step["send"]["block"]["size"])
            for offset, data in step["contents"].items():
                os.pwrite(descriptor, bytes.fromhex(data), int(offset))
            wire.send(step["send"], descriptor)
            os.close(descriptor)
        else:
            answers = wire.ask(step["send"])
            for answer in answers:  # A time, which the first clients ignore like any field that they do not know.
                answer.get("item", {}).get("array", {}).pop("left", None)
            assert answers == step["receive"]


def test_the_keeper_answers_as_recorded(wire):
    replay(wire(), RECORDING["first kernel"])
    replay(wire(), RECORDING["second kernel"])


def test_recorded_arrays_come_back_whole(lab, wire, tmp_path):
    replay(wire(), RECORDING["first kernel"])
    k = lab.kernel(GPUWS_BACKEND="host", GPUWS_WORKSPACE="recorded")
    assert k.run("%gpu restore").count("reattached") == 3
    assert k.value("(x.tolist(), x.flags.f_contiguous)") == ([[0, 4], [2, 6]], True)
    assert k.value("(w['a'].tolist(), w[1].dtype.name, counter.tolist())") == ([1.5], "int8", [7])
    statuses = [status.split("  ")[-1] for status in k.run(RECORDING["cell"]).splitlines()]
    assert "cannot be compared" in statuses[0] and statuses[1:] == ["reused"] * 2


def leave_arrays_of_a_later_release(wire):
    replay(wire, json.loads(json.dumps(RECORDING["first kernel"]).replace(r"{\"format\":1", r"{\"format\":99")))


def test_a_description_from_a_later_release_is_left_waiting(lab, wire):
    leave_arrays_of_a_later_release(wire())
    finished = lab.python("-c", "import gpuws; print(list(gpuws.workspace()))", GPUWS_WORKSPACE="recorded")
    assert finished.stdout == "[]\n" and "Upgrade to reattach it" in finished.stderr
    assert "x" in lab.python("-m", "gpuws", "ls").stdout.split()


def test_declaring_the_name_of_a_later_releases_array_leaves_that_array_whole(lab, wire):
    def stored():
        items = [answer["item"] for answer in observer.ask({"op": "list"})[:-1]]
        return {i["array"]["name"]: (i["array"]["description"], i["array"]["blocks"]) for i in items if "array" in i}

    leave_arrays_of_a_later_release(wire())
    observer = wire()
    before = stored()
    start = "import gpuws; ws = gpuws.workspace(); "
    declare = start + "print(ws.declare('x', lambda: print('evaluated') or gpuws.xp.array([7]), keep=True).tolist())"
    printed = [lab.python("-c", declare, GPUWS_WORKSPACE="recorded").stdout for _ in range(2)]
    assert printed == ["evaluated\n[7]\n", "[7]\n"]
    assert stored().keys() - before.keys() == {"x+"}
    assert lab.python("-c", start + "ws.free('x')", GPUWS_WORKSPACE="recorded").returncode == 0
    assert "x" in before and stored() == before


def mutated(chance, value):
    junk = [None, -1, 1 << 70, 1e400, "", "x" * 5000, [], {}, [[]], True, "\ud800", {"op": "list"}]
    if isinstance(value, dict | list) and value and chance.random() < 0.85:
        value, key = value.copy(), chance.choice(list(value) if isinstance(value, dict) else range(len(value)))
        value[key] = mutated(chance, value[key])
        if chance.random() < 0.2:
            del value[key]
        return value
    return chance.choice(junk)


def test_the_parser_refuses_or_accepts_but_never_fails_otherwise():
    chance, outcomes = random.Random(0), set()
    requests = [step["send"] for step in RECORDING["first kernel"] + RECORDING["second kernel"]]
    for _ in range(20_000):
        request = chance.choice(requests)
        frame = bytearray(protocol.encode(mutated(chance, request) if chance.random() < 0.5 else request))
        for _ in range(chance.choice([0, 0, 1, 5])):
            frame[chance.randrange(len(frame))] = chance.randrange(256)
        try:
            for message, _ in protocol.decode(frame[: chance.choice([None, chance.randrange(len(frame))])]):
                outcomes.add(protocol.operation_of(message))
        except protocol.ProtocolError:
            outcomes.add("refused")
    assert outcomes == {"refused", *(request["op"] for request in requests)}


def test_malformed_messages_drop_that_client_only(lab, wire):
    bystander = wire()
    replay(bystander, RECORDING["first kernel"][:-1])
    before = bystander.ask({"op": "list"})
    for body in (b"", b"[]", b"\xff", b"[" * 100_000, b'{"op": "hello"}', b'{"op": "close"}', b'{"op": "_leave"}'):
        rude = wire()
        rude.send(body)
        assert rude.receive() is None, body
    for header in (struct.pack(">IB", protocol.MESSAGE_LIMIT + 1, 0), struct.pack(">IB", 2, 1) + b"{}"):
        rude = wire()
        rude.socket.sendall(header)
        assert rude.receive() is None
    assert wire(greet=False).ask({"op": "list"}) == [None]
    chance = random.Random(1)
    requests = [step["send"] for step in RECORDING["first kernel"]]
    for number in range(300):
        rude = wire()
        rude.ask({"op": "open", "name": f"fuzz{number}", "owner": None, "linger": 0})
        with contextlib.suppress(ConnectionError):
            for _ in range(3):
                rude.send(mutated(chance, chance.choice(requests)), chance.choice([None, 2]))
        rude.socket.close()
    eventually(lambda: bystander.ask({"op": "list"}) == before)


def test_a_client_that_does_not_read_holds_up_nobody(wire):
    deaf, other = wire(), wire()
    replay(other, RECORDING["first kernel"][:-1])
    deaf.socket.setblocking(False)
    with contextlib.suppress(BlockingIOError):
        for _ in range(100_000):
            deaf.send({"op": "list"})
    assert "done" in other.ask({"op": "list"})[-1]


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to act as a second user")
def test_both_ends_check_the_peers_user(lab, wire, tmp_path):
    wire().ask({"op": "list"})
    directory = rendezvous.keeper_directory(str(lab.runtime_dir))
    # The directory already keeps other users out, so it is opened up to reach the second check.
    as_stranger = f"""
    import os, socket
    os.chdir({directory!r}); os.chmod(".", 0o777); os.chmod("keeper.sock", 0o777)
    client = socket.socket(socket.AF_UNIX); client.settimeout(30)
    os.seteuid(12345); client.connect("keeper.sock"); os.seteuid(0); os.chmod(".", 0o700)
    print(client.recv(1))
    """
    assert lab.script(as_stranger) == "b''"
    impostor = f"""
    import os, socket
    from gpuws._keeper import rendezvous
    os.makedirs("other/gpuws-0", 0o700)
    listener = socket.socket(socket.AF_UNIX); listener.bind("other/gpuws-0/keeper.sock")
    os.seteuid(12345); listener.listen(); os.seteuid(0)
    try: rendezvous.connect({str(tmp_path / "other")!r})
    except rendezvous.Unavailable as error: print(error)
    """
    assert lab.script(impostor).endswith("belongs to user 12345")


def test_a_workspace_in_use_gives_the_next_free_number():
    holdings = Holdings()
    for owner in "abc":
        holdings.find("w", owner).enter(object(), owner, 1)
    assert list(holdings.by_name) == ["w", "w#2", "w#3"]
