"""Walks as text and as Mermaid diagrams."""

from collections.abc import Callable, Iterable

from .streams import Gate, Sink, Source, Stage, Stream
from .walk import Edge, Walk


def _label(edge: Edge) -> str:
    stream: Stream = edge.stream
    parts = ["next turn"] if isinstance(edge.reader, Gate) and edge.reader in stream.loops else []
    if stream.unpacking:
        parts.append(stream.unpacking)
    if stream.policy is not None:
        parts.append(stream.policy.__qualname__ if callable(stream.policy) else repr(stream.policy))
    return ", ".join(part for part in parts if not part.startswith("_"))


def _title(stage: Stage) -> str:
    return f"[{stage.name}]" if isinstance(stage, Source | Sink) else stage.name


def _links(walk: Walk) -> dict[tuple[Stage, Stage, str], Edge]:
    return {
        (edge.writer, edge.reader, _label(edge)): edge
        for edge in walk.edges
        if edge.writer is not edge.reader
    }


def as_text(walk: Walk, transport: Callable[[Edge], str]) -> list[str]:
    return [
        f"{_title(writer)} -> {_title(reader)}"
        + (f"  ({label})" if label else "")
        + f"  by {transport(edge)}"
        for (writer, reader, label), edge in _links(walk).items()
    ]


def as_mermaid(walks: Iterable[Walk]) -> str:
    lines = ["flowchart LR"]
    for number, walk in enumerate(walks):
        ids = {stage: f"w{number}s{index}" for index, stage in enumerate(walk.stages)}
        lines.append(f'  subgraph w{number}["{walk.name}"]')
        for stage, name in ids.items():
            opening, closing = ("([", "])") if isinstance(stage, Source | Sink) else ("[", "]")
            lines.append(f'    {name}{opening}"{stage.name}"{closing}')
        for writer, reader, label in _links(walk):
            lines.append(
                f"    {ids[writer]} -->" + (f'|"{label}"|' if label else "") + f" {ids[reader]}"
            )
        lines.append("  end")
    return "\n".join(lines)
