"""A timeline of steps and deliveries, in Chrome's JSON format, which Perfetto opens."""

import json
import time
from collections.abc import Hashable, Iterable, Mapping, Sized
from pathlib import Path

from ...errors import StreamflowError
from ..protocol import TraceEvent


class TraceBuffer:
    """One process's events that have not yet gone to the file."""

    def __init__(self) -> None:
        self._events: list[TraceEvent] = []

    def add_step(
        self, track: str, node: str, began: float, seconds: float, batch: int, log_ids: list[str]
    ) -> None:
        event = TraceEvent(track, node, began, seconds, {"batch": batch, "requests": log_ids})
        self._events.append(event)

    def add_delivery(self, edge: str, log_id: str, items: Sized) -> None:
        event = TraceEvent(
            "edges", edge, time.time(), None, {"request": log_id, "items": len(items)}
        )
        self._events.append(event)

    def take(self) -> list[TraceEvent]:
        events = self._events
        self._events = []
        return events


class TraceFile:
    """It is written as it goes, and opens even if it is cut short."""

    def __init__(self, path: Path) -> None:
        try:
            self._file = path.open("w")
        except OSError as error:
            raise StreamflowError(f"Cannot write the trace {path}: {error.strerror}.") from None
        self._ids: dict[Hashable, int] = {}
        self._separator = "[\n"

    def add(self, process: str, events: Iterable[TraceEvent]) -> None:
        for event in events:
            pid = self._id_of(process, "process_name", process)
            tid = self._id_of((process, event.track), "thread_name", event.track, pid)
            record = {"name": event.name, "ts": round(event.began * 1e6), "pid": pid, "tid": tid}
            if event.seconds is None:
                record |= {"ph": "i", "s": "t"}
            else:
                record |= {"ph": "X", "dur": round(event.seconds * 1e6)}
            self._write(record | {"args": event.details})
        self._file.flush()

    def close(self) -> None:
        self._file.write("\n]\n" if self._ids else "[]\n")
        self._file.close()

    def _id_of(self, key: Hashable, kind: str, name: str, pid: int | None = None) -> int:
        """The format numbers processes and tracks, and names each number once."""
        if key not in self._ids:
            number = self._ids[key] = len(self._ids) + 1
            ids = {"pid": pid or number, "tid": number}
            self._write({"name": kind, "ph": "M", **ids, "args": {"name": name}})
        return self._ids[key]

    def _write(self, record: Mapping[str, object]) -> None:
        self._file.write(self._separator + json.dumps(record))
        self._separator = ",\n"
