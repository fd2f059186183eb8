"""Decides which partition each stage belongs to, from the `nodes` and `walks` of a file."""

from collections.abc import Collection, Iterable, Mapping

from ..errors import TopologyError, suggest
from ..graph import Walk
from ..graph.streams import Operation
from ..model import Model
from .document import Document
from .resolved import selectors
from .schema import TopologyFile


def partition_rules(
    document: Document, file: TopologyFile, model: Model, served: Collection[str]
) -> dict[str, str]:
    """Returns the partition for each of the `selectors` that the file uses.

    Every stage of the served tasks must match one of them.
    """
    walks = model.walks(model.tasks)
    op_names = [stage.name for _, stage in operations(walks.values())]
    known_entries = dict.fromkeys([*model.nodes(model.tasks), *op_names])

    rules: dict[str, str] = {}
    for name, partition in file.partitions.items():
        for walk in partition.walks or ():
            if walk not in walks:
                sentence = f"There is no Walk {walk!r}. {suggest(walk, walks)}"
                raise document.error(("partitions", name, "walks"), sentence)

        key = ("partitions", name, "nodes")
        for entry in partition.nodes:
            noun = _noun_for(entry)
            if entry not in known_entries:
                alike = [each for each in known_entries if _noun_for(each) == noun]
                raise document.error(key, f"There is no {noun} {entry!r}. {suggest(entry, alike)}")
            for selector in _selectors_for(entry, partition.walks):
                if selector in rules:
                    raise document.error(
                        key,
                        f"{noun.capitalize()} {entry!r} is already in partition "
                        f"{rules[selector]!r}. Keep one, or say which `walks` or ops each has.",
                    )
                rules[selector] = name

    if _unplaced(rules, model, served):
        raise _unplaced_error(document, rules, model, served)
    return rules


def operations(walks: Iterable[Walk]) -> list[tuple[Walk, Operation]]:
    return [
        (walk, stage) for walk in walks for stage in walk.stages if isinstance(stage, Operation)
    ]


def node_of(selector: str) -> str:
    """The node in a selector, which has the form `[walk:]node[.op]`."""
    _, _, node_and_op = selector.rpartition(":")
    node, _, _ = node_and_op.partition(".")
    return node


def _noun_for(entry: str) -> str:
    return "op" if "." in entry else "node"


def _selectors_for(entry: str, walks: list[str] | None) -> list[str]:
    if not walks:
        return [entry]
    return [f"{walk}:{entry}" for walk in walks]


def _unplaced(
    rules: Mapping[str, str], model: Model, tasks: Iterable[str]
) -> list[tuple[Walk, Operation]]:
    return [
        (walk, stage)
        for walk, stage in operations(model.walks(tasks).values())
        if rules.keys().isdisjoint(selectors(walk, stage))
    ]


def _unplaced_error(
    document: Document, rules: Mapping[str, str], model: Model, served: Collection[str]
) -> TopologyError:
    """Names the first stage that is in no partition, and the tasks that do not need it."""
    walk, stage = _unplaced(rules, model, served)[0]
    node, _, _ = stage.name.rpartition(".")
    if any(node_of(selector) == node for selector in rules):
        subject = f"The op {stage.name!r} of Walk {walk.name!r}"
    else:
        subject = f"Node {node!r}"

    advice = "Add it to one"
    possible_tasks = [task for task in served if not _unplaced(rules, model, [task])]
    if possible_tasks:
        advice += f", or do without it: `tasks: [{', '.join(possible_tasks)}]`"
    return document.error(("partitions",), f"{subject} is in no partition. {advice}.")
