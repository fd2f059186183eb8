"""A timeline in Chrome's JSON format, which Perfetto opens. It is written as it goes, and opens even if cut short."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ..errors import StreamflowError
from .gauges import Event


class Trace:
    def __init__(self, path: Path) -> None:
        try:
            self._file = path.open("w")
        except OSError as error:
            raise StreamflowError(f"Cannot write the trace {path}: {error.strerror}.") from None
        self._numbers: dict[Any, int] = {}
        self._separator = "[\n"

    def add(self, process: str, events: Iterable[Event]) -> None:
        for track, name, began, seconds, details in events:
            pid = self._number(process, "process_name", process)
            place = {"pid": pid, "tid": self._number((process, track), "thread_name", track, pid)}
            shape = {"ph": "i", "s": "t"} if seconds is None else {"ph": "X", "dur": round(seconds * 1e6)}
            self._write({"name": name, "ts": round(began * 1e6), **place, **shape, "args": details})
        self._file.flush()

    def close(self) -> None:
        self._file.write("\n]\n" if self._numbers else "[]\n")
        self._file.close()

    def _number(self, key: Any, kind: str, name: str, pid: int | None = None) -> int:
        if key not in self._numbers:
            number = self._numbers[key] = len(self._numbers) + 1
            self._write({"name": kind, "ph": "M", "pid": pid or number, "tid": number, "args": {"name": name}})
        return self._numbers[key]

    def _write(self, event: dict[str, Any]) -> None:
        self._file.write(self._separator + json.dumps(event))
        self._separator = ",\n"
