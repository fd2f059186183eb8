"""A long chaos test: 10,000 requests, with ten workers killed or frozen in the first half."""

import contextlib
import logging
import tempfile
from pathlib import Path

from tests.operations.chaos import SIGNALS, Chaos, processes, server_for_chaos

ROUNDS = 10
REQUESTS = 1000


def main() -> None:
    logging.disable()
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.closing(server_for_chaos(Path(folder))) as server,
    ):
        chaos = Chaos(server, seed=1)
        print("| Requests | Front and clients, MB | Each worker, MB |\n|---|---|---|")
        for number in range(ROUNDS):
            # A restart would hide a worker's leak, so the second half has none.
            chaos.run(REQUESTS, SIGNALS if number < ROUNDS // 2 else ())
            front, *workers = (
                f"{process.memory_info().rss / 1e6:.0f}" for process in processes(server)
            )
            print(f"| {chaos.outcomes.total()} | {front} | {', '.join(workers)} |", flush=True)
        print(dict(chaos.outcomes))


if __name__ == "__main__":
    main()
