"""This checkout beside another, such as the last release: the runtime's cost, and tokens a second.

The other checkout must have its C kernels built in place. The two take turns in one run.
"""

import argparse
import functools
import os
import re
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

from streamflow import Client

from .harness import HEADER, interleave, row, server
from .llm_workload import fresh_prompts, served

ROOT = Path(__file__).parent.parent
PACKAGES = {
    "streamflow": "streamflow",
    "streamflow_models": "models",
    "streamflow_topologies": "topologies",
    "bench": "bench",
}


def python_for(checkout: Path, folder: Path) -> list[str]:
    """A command that runs this Python with that checkout's packages."""
    folder.mkdir()
    for package, source in PACKAGES.items():
        os.symlink(checkout.resolve() / source, folder / package)
    return ["env", f"PYTHONPATH={folder}", sys.executable, "-P"]


def runtime_costs(python: list[str]) -> dict[str, float]:
    table = subprocess.run([*python, "-m", "bench.runtime"], check=True, stdout=subprocess.PIPE)
    header, _, *rows = table.stdout.decode().splitlines()
    counts = re.findall(r"At (\d+)", header)
    costs = {}
    for line in rows:
        label, *cells = (cell.strip() for cell in line.strip("| ").split("|"))
        for count, cell in zip(counts, cells, strict=True):
            costs[f"{label}, µs at {count}"] = float(cell)
    return costs


def compare_runtime(pythons: dict[str, list[str]], runs: int) -> None:
    costs = {name: defaultdict(list) for name in pythons}
    for _ in range(runs):
        for name, python in pythons.items():
            for work, cost in runtime_costs(python).items():
                costs[name][work].append(cost)
    for work, ours in costs["ours"].items():
        if work in costs["other"]:
            row(work, ours, "the other", costs["other"][work], lower_wins=True)


def compare_llm(pythons: dict[str, list[str]], runs: int) -> None:
    with (
        server("voice", command=[*pythons["ours"], "-m", "streamflow"]) as (our_url, _),
        server("voice", command=[*pythons["other"], "-m", "streamflow"]) as (other_url, _),
    ):
        contenders = {
            "ours": functools.partial(served, Client(our_url)),
            "other": functools.partial(served, Client(other_url)),
        }
        interleave(contenders, [fresh_prompts(1)])
        for count in (1, 8, 16):
            rates = interleave(contenders, [fresh_prompts(count) for _ in range(runs)])
            row(f"tokens a second at {count}", rates["ours"], "the other", rates["other"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", type=Path, help="the other checkout")
    parser.add_argument("--only", choices=["runtime", "llm"])
    parser.add_argument("--runs", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        pythons = {
            "ours": python_for(ROOT, Path(folder, "ours")),
            "other": python_for(arguments.other, Path(folder, "other")),
        }
        print(HEADER)
        if arguments.only != "runtime":
            compare_llm(pythons, arguments.runs)
        if arguments.only != "llm":
            compare_runtime(pythons, arguments.runs)


if __name__ == "__main__":
    main()
