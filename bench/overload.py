"""The `voice` server at four times its capacity, beside first-come, first-served scheduling."""

import argparse
import asyncio
import json
from pathlib import Path

import psutil

from streamflow.loadgen.exchange import Exchange, Route, Workload
from streamflow.loadgen.load import Level, Target
from streamflow.loadgen.report import plot, summarise

from .harness import server

TEXTS = [
    "Your parcel left our depot this morning. "
    "It should reach you before six, and the driver will ring twice. "
    "If nobody is at home, we will leave it with a neighbour and put a card through your door.",
    "I can move the appointment to Thursday. Would the morning or the afternoon suit you better? "
    "Please bring your letter with you, and try to arrive about ten minutes early.",
]
SPEECH = Workload(Route.SPEECH, TEXTS)
GAP_MS = 100
SECONDS = 40
SETTLING_SECONDS = 10


def steady_throughput(exchanges: list[Exchange], seconds: float) -> float:
    """Audio seconds a second while the load was on, once it had settled."""
    began = min(each.meter.started for each in exchanges)
    pieces = [
        (each.meter.started - began + at, length)
        for each in exchanges
        for at, length in each.meter.pieces
    ]
    return sum(length for at, length in pieces if SETTLING_SECONDS <= at < seconds) / (
        seconds - SETTLING_SECONDS
    )


def stolen_share() -> float:
    """Of the processors' time since the last call, what a virtual machine's host gave to others.

    Linux only.
    """
    return psutil.cpu_times_percent().steal / 100


async def compare(paced: Target, plain: Target, figure: Path | None) -> None:
    closed = [await plain.load(SPEECH, Level(concurrency=count), 25) for count in (4, 16)]
    peak = max(steady_throughput(each, 25) for each in closed)
    length = sum(each.meter.seconds for each in closed[-1]) / len(closed[-1])
    await paced.load(SPEECH, Level(concurrency=4), 5)
    print(f"The peak is {peak:.1f} audio seconds a second, in streams of {length:.1f} s.\n")
    columns = (
        "Served | Gap-free | Refused | Longest stall, ms | "
        "First audio p99, ms | Of the peak | Stolen"
    )
    print(f"| Load | Server | {columns} |\n{'|---' * 9}|")
    runs = []
    for times in (0.5, 1, 4):
        for name, target in (("by deadline", paced), ("first come, first served", plain)):
            stolen_share()  # starts the interval
            exchanges = await target.load(SPEECH, Level(rate=times * peak / length), SECONDS)
            run = summarise(exchanges, GAP_MS) | {"url": name, "load": f"{times}x capacity"}
            runs.append(run)
            assert not run["failed"], json.dumps(run["errors"])
            keys = "completed", "gap_free", "refused", "longest_stall_ms", "first_audio_ms_p99"
            shares = f"{steady_throughput(exchanges, SECONDS) / peak:.0%} | {stolen_share():.0%} |"
            print(
                f"| {times}x | {name} |", *(f"{run[key]:.0f} |" for key in keys), shares, flush=True
            )
    if figure:
        plot(runs, figure)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", type=Path)
    figure = parser.parse_args().plot
    many = ("--max-connections", "1024")
    with (
        server("voice", *many) as (paced, _),
        server("voice", *many, "--no-deadlines") as (plain, _),
    ):
        asyncio.run(compare(Target(paced), Target(plain), figure))


if __name__ == "__main__":
    main()
