"""Changing audio as it streams, with FFmpeg's filters."""

import contextlib
import fractions
import math
from collections.abc import Sequence

import av
import av.filter
import numpy as np

from .audio import Audio

Filter = tuple[str, str]
"""A name and its arguments."""


def at_speed(speed: float) -> list[Filter]:
    """Returns filters that change the speed and keep the pitch.

    One stage does well only between half and twice the speed.
    """
    stages = math.ceil(abs(math.log2(speed)))
    return [("atempo", f"{speed ** (1 / stages):.6f}") for _ in range(stages)]


def without_noise(audio: Audio, decibels: float) -> Audio:
    # The quietest windows give the noise level: the filter's own tracking is too slow for a turn.
    windows = np.array_split(audio.samples, max(int(audio.seconds * 30), 1))
    levels = [np.linalg.norm(window) / math.sqrt(len(window) or 1) for window in windows]
    noise_level = np.percentile(levels, 10)
    noise_floor = np.clip(20 * math.log10(noise_level + 1e-9) + 3, -80, -30)

    filters = [("highpass", "f=80"), ("afftdn", f"nr={decibels}:nf={noise_floor:.1f}")]
    chain = FilterChain(audio.rate, audio.rate, filters)
    return Audio.join([chain.process(audio), chain.finish()])


class FilterChain:
    """Filters and resamples one stream. The output does not depend on how the input was split."""

    def __init__(self, rate: int, output_rate: int, filters: Sequence[Filter] = ()) -> None:
        self._rate = rate
        self._output_rate = output_rate
        self._samples = 0
        self._graph: av.filter.Graph | None = None
        if filters or rate != output_rate:
            graph = av.filter.Graph()
            source = graph.add_abuffer(
                sample_rate=rate, format="flt", layout="mono", time_base=self._time_base
            )
            last = [
                ("aformat", f"sample_fmts=flt:sample_rates={output_rate}"),
                ("abuffersink", None),
            ]
            nodes = [graph.add(name, arguments) for name, arguments in (*filters, *last)]
            graph.link_nodes(source, *nodes).configure()
            self._graph = graph

    def process(self, audio: Audio) -> Audio:
        if self._graph is None:
            return audio
        if len(audio.samples):
            samples = np.ascontiguousarray(audio.samples)
            frame = av.AudioFrame.from_ndarray(samples[None], "flt", "mono")
            frame.sample_rate = self._rate
            frame.pts = self._samples
            frame.time_base = self._time_base
            self._samples += frame.samples
            self._graph.push(frame)
        return self._take()

    def finish(self) -> Audio:
        if self._graph is not None:
            self._graph.push(None)
        return self._take()

    @property
    def _time_base(self) -> fractions.Fraction:
        return fractions.Fraction(1, self._rate)

    def _take(self) -> Audio:
        pieces = [np.zeros(0, np.float32)]
        with contextlib.suppress(av.error.BlockingIOError, av.error.EOFError):
            while self._graph is not None:
                pieces.append(self._graph.pull().to_ndarray()[0])
        return Audio(np.concatenate(pieces), self._output_rate)
