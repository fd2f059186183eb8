"""The runtime's own cost, through real workers, with nodes that do nothing.

On a GPU it bounds the steps a second.
"""

import asyncio
import json
import statistics
import tempfile
import time
from pathlib import Path

from streamflow.partitions.supervisor import Supervisor
from streamflow.topology import load_topology

COUNTS = (1, 16, 256)
RUNS = 3
TOPOLOGY = {
    "model": "bench.idle:MODEL",
    "partitions": {name: {"nodes": name, "worker": name} for name in ("near", "far")},
    "nodes": {"near": {"max_batch": 256, "kv_cache_tokens": 1 << 21}},
}
ROWS = {  # the task, its turns, and how many of the thing a turn has
    "a loop's turn, with no engine": ("turn", 200, 1),
    "a token step, with paged KV and a stop signal": ("step", 200, 1),
    "the same, in streams ten times as long": ("step", 2000, 1),
    "a token step in a loop that is not lowered": ("general_step", 200, 1),
    "a hop between workers": ("hop", 200, 2),
}


async def microseconds_each(supervisor: Supervisor, task: str, requests: int, turns: int) -> float:
    async def run() -> None:
        async for _ in await supervisor.open(task, {}, {"turns": turns}):
            pass

    started = time.perf_counter()
    await asyncio.gather(*(run() for _ in range(requests)))
    return (time.perf_counter() - started) / (requests * turns) * 1e6


async def measure(path: Path) -> None:
    supervisor = Supervisor(load_topology(path))
    try:
        await supervisor.start()
        print(
            "| Microseconds for each request |",
            *(f"At {count} |" for count in COUNTS),
            "\n|---|---|---|---|",
        )
        for label, (task, turns, each) in ROWS.items():
            runs = [
                [await microseconds_each(supervisor, task, n, turns) / each for n in COUNTS]
                for _ in range(RUNS)
            ]
            print(
                f"| {label} |",
                *(f"{statistics.median(column):.0f} |" for column in zip(*runs, strict=True)),
                flush=True,
            )
    finally:
        supervisor.stop()


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "idle.yaml"
        path.write_text(json.dumps(TOPOLOGY))
        asyncio.run(measure(path))


if __name__ == "__main__":
    main()
