"""Walks as text and as Mermaid diagrams."""

from collections.abc import Callable, Iterable

from .streams import Gate, Sink, Source, Stage
from .walk import Edge, Walk


def _label(edge: Edge) -> str:
    stream = edge.stream
    parts = []
    if isinstance(edge.reader, Gate) and edge.reader in stream.loops:
        parts.append("next turn")
    if stream.unpacking:
        parts.append(stream.unpacking)
    if callable(stream.policy):
        parts.append(stream.policy.__qualname__)
    elif stream.policy is not None:
        parts.append(repr(stream.policy))
    return ", ".join(part for part in parts if not part.startswith("_"))


def _title(stage: Stage) -> str:
    return f"[{stage.name}]" if isinstance(stage, Source | Sink) else stage.name


def _distinct_edges(walk: Walk) -> dict[tuple[Stage, Stage, str], Edge]:
    return {
        (edge.writer, edge.reader, _label(edge)): edge
        for edge in walk.edges
        if edge.writer is not edge.reader
    }


def as_text(walk: Walk, transport: Callable[[Edge], str]) -> list[str]:
    lines = []
    for (writer, reader, label), edge in _distinct_edges(walk).items():
        note = f"  ({label})" if label else ""
        lines.append(f"{_title(writer)} -> {_title(reader)}{note}  by {transport(edge)}")
    return lines


def as_mermaid(walks: Iterable[Walk]) -> str:
    lines = ["flowchart LR"]
    for number, walk in enumerate(walks):
        ids = {stage: f"w{number}s{index}" for index, stage in enumerate(walk.stages)}
        lines.append(f'  subgraph w{number}["{walk.name}"]')
        for stage, name in ids.items():
            box = f'["{stage.name}"]'
            if isinstance(stage, Source | Sink):
                box = f"({box})"
            lines.append(f"    {name}{box}")
        for writer, reader, label in _distinct_edges(walk):
            arrow = f'-->|"{label}"|' if label else "-->"
            lines.append(f"    {ids[writer]} {arrow} {ids[reader]}")
        lines.append("  end")
    return "\n".join(lines)
