"""What the commands show while they work."""

import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from rich.console import Console
from rich.live import Live
from rich.text import Text

from ..client.requests import Response
from ..errors import StreamflowError
from ..loadgen.meter import PlaybackMeter
from ..media.audio import Audio
from .sound import Speakers

if TYPE_CHECKING:
    from ..partitions.verify import Verdict
console = Console(stderr=True, highlight=False, markup=False, emoji=False, soft_wrap=True)


class StartupProgress:
    """A line for each step of start-up. Downloads add their own bars, so nothing here redraws."""

    def __init__(self) -> None:
        self._started = time.monotonic()

    def __call__(self, doing: str) -> None:
        console.print(f"{time.monotonic() - self._started:5.1f} s  {doing}", style="dim")

    def finish(self, message: str) -> None:
        console.print(f"{time.monotonic() - self._started:5.1f} s  {message}")


def require_writable(path: Path) -> None:
    if path.is_dir():
        raise StreamflowError(f"Cannot write {path}: it is a folder.")
    if not path.parent.is_dir():
        raise StreamflowError(f"Cannot write {path}: its folder does not exist.")


def play_reply(request: Callable[[], Response], out: Path | None, aloud: bool) -> dict[str, str]:
    """Make the request, and show, play and save what comes. Returns its texts."""
    meter = PlaybackMeter()
    speakers = Speakers()
    texts: dict[str, str] = {}
    pieces: list[Audio] = []

    def lines() -> list[str]:
        labels = {"transcript": "You: ", "text": "Reply: "}
        return [label + texts[name] for name, label in labels.items() if texts.get(name)]

    try:
        with Live(
            console=console,
            transient=True,
            get_renderable=lambda: Text("\n".join([*lines(), str(meter)])),
        ):
            for name, value in request():
                if isinstance(value, str):
                    texts[name] = texts.get(name, "") + value
                elif isinstance(value, Audio):
                    meter.add(value.seconds)
                    pieces.append(value)
                    if aloud:
                        speakers.play(value)
            summary = str(meter)
            if out and pieces:
                save(Audio.join(pieces), out)
            speakers.finish()
    finally:
        speakers.finish(at_once=True)
    for line in lines():
        print(line, flush=True)
    if pieces:
        if out:
            summary += f"\nWrote {meter.seconds:.1f} s of speech to {out}"
        console.print(summary)
    if speakers.problem and not out:
        raise StreamflowError(f"Cannot play: {speakers.problem}. Write a file with --out instead.")
    return texts


def save(audio: Audio, out: Path) -> None:
    try:
        audio.save(out)
    except OSError as error:
        raise StreamflowError(f"Cannot write {out}: {error.strerror}.") from None


def print_verdicts(verdicts: Sequence["Verdict"]) -> None:
    words = {True: "ok", False: "FAILED", None: "-"}
    rows = [("Where", "Fast path", "Result", "Against the plain path")]
    rows += [(each.place, each.path, words[each.passed], each.detail) for each in verdicts]
    widths = [max(len(row[column]) for row in rows) for column in range(3)]
    for *cells, detail in rows:
        print(*map(str.ljust, cells, widths), detail, sep="  ")
    if remedies := [each.remedy for each in verdicts if each.passed is False]:
        print("\nTo switch off what failed, set in the topology:", *remedies, sep="\n  ")
