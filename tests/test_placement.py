import random
import re

import pytest
import torch
import yaml

from streamflow import TopologyError
from streamflow.partitions.frontend.routing import Router
from streamflow.topology import Topology, load_topology
from streamflow.topology.memory import check_devices
from streamflow.topology.plan import describe
from tests.damage import garbled, reshaped, within_megabytes
from tests.helpers import ROOT
from tests.models.stage import topology_with
from tests.operations import drone

SHIPPED = sorted(path.stem for path in (ROOT / "topologies").glob("*.yaml"))


@pytest.fixture
def load(tmp_path):
    return lambda *keys, **more: load_topology(drone.write_topology(tmp_path, *keys, **more))


@pytest.mark.parametrize("name", SHIPPED)
def test_every_shipped_topology_is_in_the_docs_and_survives_the_trip_to_a_worker(name, tmp_path):
    (weights := tmp_path / "vjepa2-ac-vitg.pt").touch()
    topology = load_topology(name, checkpoint=str(weights) if name == "vjepa2_ac" else None)
    assert Topology.from_json(topology.to_json()) == topology
    assert f"`{name}`" in (ROOT / "docs/topologies.md").read_text()


def test_replicas_and_ranks_take_consecutive_gpus_on_each_host(load):
    topology = load("device: cuda:1, replicas: 3, tp_size: 2, host: [a, a, b]", "host: b")
    assert [(name, worker.host, worker.device) for name, worker in topology.workers.items()] == [
        ("one.replica0", "a", "cuda:1"),
        ("one.replica0.rank1", "a", "cuda:2"),
        ("one.replica1", "a", "cuda:3"),
        ("one.replica1.rank1", "a", "cuda:4"),
        ("one.replica2", "b", "cuda:1"),
        ("one.replica2.rank1", "b", "cuda:2"),
        ("two", "b", "cpu"),
    ]


@pytest.mark.parametrize(
    ("mind", "throat", "rest", "advice"),
    [
        ("", "tp_size: 2", "", "None of its nodes can be sharded. Use `replicas`."),
        ("", "", "nodes: {throat: {tp_size: 2}}", "Those that can: mind."),
        ("tp_size: 3, device: [cuda:0, cuda:1]", "", "", "need 3 devices"),
        ("tp_size: 2, device: [cuda:0, cuda:0]", "", "", "each on its own GPU"),
        ("replicas: 3, host: [a, b]", "", "", "one for each of the 3 replicas"),
        ("walks: [compose]", "", "", "The op 'mind.read' of Walk 'speak' is in no partition"),
        ("walks: [speek]", "", "", "Did you mean 'speak'?"),
        ("", "", "  more: {nodes: mind.thing}", "Did you mean 'mind.think'?"),
        ("", "", "  more: {nodes: mind}", "say which `walks` or ops each has"),
        (
            "",
            "",
            "  more: {nodes: mind.think, worker: one, replicas: 2}",
            "its partitions must agree",
        ),
        ("host: a", "", "hosts: {b: {resources: {x: 1}}}", "No partition has the host 'b'"),
    ],
)
def test_an_impossible_placement_says_what_to_change(load, mind, throat, rest, advice):
    with pytest.raises(TopologyError, match=rf"drone.yaml:\d+: .*{re.escape(advice)}"):
        load(mind, throat, rest)


def test_too_few_gpus(load, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    topology = load("device: cuda, tp_size: 2")
    with pytest.raises(TopologyError, match=r"needs cuda:1, .* lower `replicas` or `tp_size`"):
        check_devices(topology, *topology.hosts)


@pytest.mark.parametrize(
    ("mind", "throat", "rest", "transport"),
    [
        ("", "", "", "shared memory"),
        ("device: cuda:0", "device: cuda:1", "", "CUDA IPC"),
        ("device: cuda:0", "device: cuda:1", "workers: {two: {cuda_ipc: false}}", "shared memory"),
        ("host: a", "host: b", "", "nng over TCP with TLS"),
        ("host: a", "host: b", "between_hosts: mooncake", "Mooncake"),
        (
            "host: a",
            "replicas: 2, host: [a, b]",
            "between_hosts: nng",
            "shared memory or nng over TCP",
        ),
    ],
)
def test_plan_gives_each_edges_transport(load, mind, throat, rest, transport):
    lines = describe(load(mind, throat, rest)).splitlines()
    assert transport in next(line for line in lines if "loop turn -> throat.sing" in line)
    assert "reference" in next(line for line in lines if "mind.think -> loop turn" in line)


def test_plan_gives_each_devices_memory(omni, tmp_path):
    plan = describe(load_topology(topology_with("qwen3_omni_pd", tmp_path, omni.folder)))
    assert re.findall(r"total on (cuda:\d): about \d", plan) == ["cuda:0", "cuda:1", "cuda:2"]


def conversation(topic, turns):
    said = [
        {"role": role, "content": [f"{topic} {n}"]}
        for n in range(turns)
        for role in ("user", "assistant")
    ]
    return [{"role": "system", "content": ["Be brief."]}, *said[:-1]]


def test_requests_go_to_the_least_loaded_replica_that_is_up():
    router = Router({}, {"llm": ["a", "b", "c"]})
    assert [router.acquire("llm", []) for _ in range(4)] == ["a", "b", "c", "a"]
    router.release("c")
    router.down.add("b")
    assert [router.acquire("llm", []) for _ in range(2)] == ["c", "c"]


def test_a_conversation_keeps_to_its_replica_until_that_is_far_busier_or_down():
    router = Router({}, {"llm": ["a", "b"]})
    for turn in (1, 2, 3):
        for topic, home in (("tea", "a"), ("rain", "b"))[:: 1 if turn % 2 else -1]:
            assert router.acquire("llm", conversation(topic, turn)) == home
            router.release(home)
    assert [router.acquire("llm", conversation("tea", 4)) for _ in range(6)] == ["a"] * 5 + ["b"]
    router.down.add("b")
    assert router.acquire("llm", conversation("rain", 4)) == "a"


@pytest.mark.slow
def test_a_malformed_topology_loads_or_gets_an_error_that_points_at_it(tmp_path):
    rng = random.Random(0)
    refused = 0
    path = tmp_path / "mine.yaml"
    texts = [
        (ROOT / f"topologies/{name}.yaml").read_bytes()
        for name in ("orpheus_two_hosts", "qwen3_omni_pd")
    ]
    marks = [
        b"&a ",
        b"*a",
        b"!!set ",
        b"!!int ",
        b"!!bool ",
        b"!!timestamp ",
        b"? ",
        b"<<: ",
        b"[" * 2000,
        b"\t",
        b"\0",
    ]
    for _ in range(300):
        text = rng.choice(texts)
        whole = yaml.safe_dump(reshaped(rng, yaml.safe_load(text))).encode()
        path.write_bytes(garbled(rng, text, marks) if rng.random() < 0.5 else whole)
        try:
            load_topology(path)
        except TopologyError as error:
            refused += 1
            assert str(error).startswith(str(path))
    assert 100 < refused < 300


@pytest.mark.parametrize(
    "form", ["[{0}, {0}, {0}, {0}]", "{{<<: [{0}, {0}, {0}, {0}]}}", "{{? [{0}, {0}, {0}] : 1}}"]
)
def test_aliases_cannot_make_a_small_file_huge(tmp_path, form):
    lines = ["a0: &a0 {x: 1}", *(f"a{n + 1}: &a{n + 1} {form.format(f'*a{n}')}" for n in range(40))]
    (path := tmp_path / "mine.yaml").write_text("\n".join(lines))
    with within_megabytes(32), pytest.raises(TopologyError, match=r"aliases|must be a name"):
        load_topology(path)
