"""From a topology file to a `Topology`. Nothing here uses the network or reads a weight."""

import os
from collections.abc import Collection, Sequence
from importlib import resources
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from ..errors import CheckpointError, TopologyError, suggest
from ..graph import Node
from ..model import Model
from ..model.registry import find_model
from ..model.validation import Path as KeyPath
from ..model.validation import first_problem
from .document import Document
from .placement import lay_out, partition_rules
from .resolved import Topology
from .schema import TopologyFile


def load_topology(
    source: str | os.PathLike[str],
    *,
    device: str | None = None,
    checkpoint: str | None = None,
    tasks: Sequence[str] | None = None,
    random_weights: bool = False,
) -> Topology:
    """`source` is a path or the name of a shipped topology.

    The other arguments override the file.
    """
    document = Document(_locate(os.fspath(source)))
    file: TopologyFile = _validate(document, TopologyFile, document.data, ())
    try:
        model = find_model(file.model)
    except TopologyError as error:
        raise document.error(("model",), str(error)) from error
    _check_names(document, "tasks", file.tasks or (), "task", model.tasks)
    served = list(file.tasks or model.tasks)
    for task in tasks or ():
        if task not in served:
            raise TopologyError(f"{document.path} serves no task {task!r}. {suggest(task, served)}")
    served = list(tasks or served)

    all_nodes = model.nodes(model.tasks)
    nodes = model.nodes(served)
    rules = partition_rules(document, file, model, served)
    _check_names(document, "nodes", file.nodes, "node", all_nodes)
    settings = {
        name: _validate(
            document, node.component.Settings, file.nodes.get(name, {}), ("nodes", name)
        )
        for name, node in all_nodes.items()
        if name in nodes or name in file.nodes
    }
    workers, placement = lay_out(
        document, file, model.walks(served).values(), rules, settings, device
    )
    return Topology(
        file.model,
        served,
        _checkpoints(document, file, model, nodes.values(), checkpoint),
        workers,
        placement,
        {name: settings[name] for name in nodes},
        {name: host.resources for name, host in file.hosts.items()},
        file.between_hosts,
        random_weights,
    )


def _locate(source: str) -> Path:
    if (path := Path(source).expanduser()).is_file():
        return path
    folder = resources.files("streamflow_topologies")
    shipped = {
        entry.name.removesuffix(".yaml"): entry
        for entry in folder.iterdir()
        if entry.name.endswith(".yaml")
    }
    if (name := source.removesuffix(".yaml")) in shipped:
        return Path(str(shipped[name]))
    raise TopologyError(
        f"{source!r} is neither a file nor a shipped topology. "
        f"{suggest(path.stem, sorted(shipped))}"
    )


def _validate(document: Document, schema: type[BaseModel], data: Any, key: KeyPath) -> Any:
    try:
        return schema.model_validate(data)
    except ValidationError as error:
        inner, sentence = first_problem(schema, error)
        raise document.error((*key, *inner), sentence) from None


def _check_names(
    document: Document, section: str, names: Collection[str], noun: str, known: Collection[str]
) -> None:
    for name in names:
        if name not in known:
            key = (section, name) if isinstance(names, dict) else (section,)
            raise document.error(key, f"There is no {noun} {name!r}. {suggest(name, known)}")


def _checkpoints(
    document: Document,
    file: TopologyFile,
    model: Model,
    nodes: Collection[Node],
    override: str | None,
) -> dict[str, str]:
    _check_names(document, "checkpoints", file.checkpoints, "checkpoint", model.checkpoints)
    needed = [
        name
        for name in model.checkpoints
        if any(name in node.component.checkpoints for node in nodes)
    ]
    if override is not None and next(iter(model.checkpoints), None) not in needed:
        raise TopologyError(
            "--checkpoint: The tasks that are served do not read the model's main checkpoint."
        )
    locations = {}
    for name in needed:
        overridden = override is not None and name == needed[0]
        if overridden and override is not None:
            locations[name] = _absolute_if_local(override, Path.cwd())
        elif name in file.checkpoints:
            locations[name] = _absolute_if_local(file.checkpoints[name], document.path.parent)
        else:
            raise document.error(
                ("checkpoints", name), "This key is required: give a Hub id or a path."
            )
        try:
            model.checkpoints[name].check(locations[name])
        except CheckpointError as error:
            if overridden:
                raise TopologyError(f"--checkpoint: {error}") from None
            raise document.error(("checkpoints", name), str(error)) from None
    return locations


def _absolute_if_local(location: str, base: Path) -> str:
    path = base / Path(location).expanduser()
    return (
        str(path.resolve())
        if location.startswith((".", "/", "~")) or os.path.exists(path)
        else location
    )
