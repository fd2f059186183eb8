"""From a file's partitions to the processes that will run, and to the place of every stage."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

from ..errors import TopologyError, suggest
from ..graph import Walk
from ..graph.streams import NodeSpec, Operation
from ..model import Model, NodeSettings
from .document import Document
from .resolved import MAIN_HOST, Worker, placed, selectors
from .schema import PartitionSection, TopologyFile, WorkerSection, parse_device


def partition_rules(
    document: Document, file: TopologyFile, model: Model, served: Collection[str]
) -> dict[str, str]:
    """The partition for each of the `selectors` that the file uses.

    They cover every stage that is served.
    """
    walks = model.walks(model.tasks)
    rules = dict[str, str]()
    known = dict.fromkeys(
        [*model.nodes(model.tasks), *(stage.name for _, stage in _operations(walks.values()))]
    )
    for name, partition in file.partitions.items():
        for named in partition.walks or ():
            if named not in walks:
                raise document.error(
                    ("partitions", name, "walks"),
                    f"There is no Walk {named!r}. {suggest(named, walks)}",
                )
        for entry in partition.nodes:
            key = ("partitions", name, "nodes")
            noun = "op" if "." in entry else "node"
            if entry not in known:
                alike = [each for each in known if ("." in each) == ("." in entry)]
                raise document.error(key, f"There is no {noun} {entry!r}. {suggest(entry, alike)}")
            for selector in (
                [f"{walk}:{entry}" for walk in partition.walks] if partition.walks else [entry]
            ):
                if selector in rules:
                    advice = "Keep one, or say which `walks` or ops each has."
                    raise document.error(
                        key,
                        f"{noun.capitalize()} {entry!r} is already in partition "
                        f"{rules[selector]!r}. {advice}",
                    )
                rules[selector] = name

    def unplaced(tasks: Iterable[str]) -> list[tuple[Walk, Operation]]:
        stages = _operations(model.walks(tasks).values())
        return [
            (walk, stage)
            for walk, stage in stages
            if rules.keys().isdisjoint(selectors(walk, stage))
        ]

    for walk, stage in unplaced(served):
        node = stage.name.rpartition(".")[0]
        partly = any(selector.rpartition(":")[2].partition(".")[0] == node for selector in rules)
        what = f"The op {stage.name!r} of Walk {walk.name!r}" if partly else f"Node {node!r}"
        possible = [task for task in served if not unplaced([task])]
        advice = (
            "Add it to one"
            + f", or do without it: `tasks: [{', '.join(possible)}]`" * bool(possible)
            + "."
        )
        raise document.error(("partitions",), f"{what} is in no partition. {advice}")
    return rules


def lay_out(
    document: Document,
    file: TopologyFile,
    walks: Collection[Walk],
    rules: Mapping[str, str],
    settings: Mapping[str, NodeSettings],
    device: str | None,
) -> tuple[dict[str, Worker], dict[str, str]]:
    """Every process, and the rules that are used, with a role in place of each partition."""
    try:
        device = None if device is None else parse_device(device)
    except ValueError as error:
        raise TopologyError(f"--device: {error}") from None
    used = {
        (placed(rules, walk, stage), stage.node.name)
        for walk, stage in _operations(walks)
        if stage.node
    }
    nodes = {node.name: node for walk in walks for node in walk.nodes}
    for name in (
        name
        for name, node in nodes.items()
        if settings[name].tp_size > 1 and not node.component.shardable
    ):
        able = (
            ", ".join(other for other, node in nodes.items() if node.component.shardable) or "none"
        )
        sentence = (
            "This node cannot be sharded, though its partition can have `replicas`. "
            f"Those that can: {able}."
        )
        raise document.error(("nodes", name, "tp_size"), sentence)
    for name, partition in file.partitions.items():
        own = [nodes[node] for holder, node in used if holder == name]
        if own and partition.tp_size > 1 and not any(node.component.shardable for node in own):
            raise document.error(
                ("partitions", name, "tp_size"), "None of its nodes can be sharded. Use `replicas`."
            )
    roles: dict[str, dict[str, PartitionSection]] = {}
    for name, partition in file.partitions.items():
        roles.setdefault(_role_of(name, partition), {})[name] = partition
    for role in file.workers.keys() - roles.keys():
        raise document.error(
            ("workers", role), f"There is no worker {role!r}. {suggest(role, roles)}"
        )
    hosts = dict.fromkeys(
        host for partition in file.partitions.values() for host in partition.host or [MAIN_HOST]
    )
    for host in file.hosts.keys() - hosts.keys():
        raise document.error(
            ("hosts", host), f"No partition has the host {host!r}. {suggest(host, hosts)}"
        )

    workers: dict[str, Worker] = {}
    for role, partitions in roles.items():
        _check_agreement(document, role, partitions)
        # A worker loads a node once, in the first of its partitions to have it.
        home: dict[str, str] = {}
        for name, partition in partitions.items():
            for node in (entry.partition(".")[0] for entry in partition.nodes):
                if (name, node) in used:
                    home.setdefault(node, name)
        if home:
            keys = file.workers.get(role, WorkerSection()).model_dump()
            sizes = {
                node: _tp_size(nodes[node], settings[node], partitions[name])
                for node, name in home.items()
            }
            workers |= _processes(document, role, partitions, home, sizes, device, keys)
    live = {name: role for role, partitions in roles.items() for name in partitions}
    return workers, {
        selector: live[name]
        for selector, name in rules.items()
        if (name, selector.rpartition(":")[2].partition(".")[0]) in used
    }


def _operations(walks: Iterable[Walk]) -> list[tuple[Walk, Operation]]:
    return [
        (walk, stage) for walk in walks for stage in walk.stages if isinstance(stage, Operation)
    ]


def _role_of(name: str, partition: PartitionSection) -> str:
    """By the file's device, so that --device changes where the processes run and not which there
    are.
    """
    if partition.worker or partition.replicas > 1:
        return partition.worker or name
    return "/".join([*(partition.host or ())[:1], partition.device[0]])


def _tp_size(node: NodeSpec, settings: NodeSettings, partition: PartitionSection) -> int:
    own = "tp_size" in settings.model_fields_set or not node.component.shardable
    return settings.tp_size if own else partition.tp_size


def _check_agreement(
    document: Document, role: str, partitions: Mapping[str, PartitionSection]
) -> None:
    widest = max(partitions.values(), key=lambda partition: len(partition.device))
    for name, partition in partitions.items():
        for key in ("device", "replicas", "host"):
            own = getattr(partition, key)
            shared = getattr(widest, key)
            if own != shared and not (key == "device" and own == shared[:1]):
                said = ", ".join(shared) if isinstance(shared, list) else shared or MAIN_HOST
                sentence = (
                    f"Worker {role!r} has `{key}: {said}`, and its partitions must agree. "
                    "Name another worker."
                )
                raise document.error(("partitions", name, key), sentence)


def _processes(
    document: Document,
    role: str,
    partitions: Mapping[str, PartitionSection],
    home: Mapping[str, str],
    tp_sizes: Mapping[str, int],
    override: str | None,
    keys: Mapping[str, Any],
) -> dict[str, Worker]:
    name, section = max(partitions.items(), key=lambda pair: len(pair[1].device))
    replicas = section.replicas
    ranks = max(tp_sizes.values())
    hosts = section.host or [MAIN_HOST]
    if len(hosts) not in (1, replicas):
        sentence = (
            f"Give one host, or one for each of the {replicas} replicas. "
            "A replica's ranks share a host."
        )
        raise document.error(("partitions", name, "host"), sentence)
    hosts = hosts * (replicas // len(hosts))
    devices = [override] if override else section.device
    if len(devices) == 1:
        kind, _, first = devices[0].partition(":")
        steps = [
            hosts[:replica].count(hosts[replica]) * ranks + r
            for replica in range(replicas)
            for r in range(ranks)
        ]
        devices = [f"cuda:{int(first) + step}" if first else kind for step in steps]
    elif len(devices) != replicas * ranks:
        sentence = (
            f"{replicas} replicas of {ranks} ranks need {replicas * ranks} devices. "
            "List them all, or the first."
        )
        raise document.error(("partitions", name, "device"), sentence)

    workers = {}
    for replica, host in enumerate(hosts):
        leader = f"{role}.replica{replica}" if replicas > 1 else role
        own = devices[replica * ranks :][:ranks]
        if set(own) != {"cpu"} and len(set(own) - {"cpu"}) < ranks:
            sentence = (
                "The ranks of a replica must be all on the CPU, or each on its own GPU, unlike "
                f"{', '.join(own)}."
            )
            raise document.error(("partitions", name, "device"), sentence)
        for rank, device in enumerate(own):
            loaded: dict[str, list[str]] = {}
            sizes = {node: size for node, size in tp_sizes.items() if rank < size}
            for node in sizes:
                loaded.setdefault(home[node], []).append(node)
            process = Worker(device, loaded, sizes, host, role, leader, rank, **keys)
            workers[f"{leader}.rank{rank}" if rank else leader] = process
    return workers
