"""Walks as text and as Mermaid diagrams."""

from collections.abc import Iterable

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


def _links(walk: Walk) -> list[tuple[Stage, Stage, str]]:
    return list(dict.fromkeys((e.writer, e.reader, _label(e)) for e in walk.edges if e.writer is not e.reader))


def as_text(walk: Walk) -> list[str]:
    return [
        f"{_title(writer)} -> {_title(reader)}" + (f"  ({label})" if label else "")
        for writer, reader, label in _links(walk)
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
            lines.append(f"    {ids[writer]} -->" + (f'|"{label}"|' if label else "") + f" {ids[reader]}")
        lines.append("  end")
    return "\n".join(lines)
