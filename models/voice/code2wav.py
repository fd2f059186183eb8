"""The node that turns frames into sound."""

from collections.abc import Generator, Iterator
from typing import Any

import soxr
import torch
from pydantic import Field
from torch import Tensor

from streamflow.chunk_policies import Chunk, Ramp
from streamflow.engines import Buckets, Job
from streamflow.graph import Items, op
from streamflow.model import Call, Component, Memory, NodeSettings, Setup

from .loudness import Leveller
from .piper_voice import VoiceConfig, VoiceWeights
from .vits_audio import Vocoder

OUTPUT_RATE = 24000


class Code2WavSettings(NodeSettings):
    first_frames: int = Field(24, ge=1, le=1024)
    max_frames: int = Field(192, ge=1, le=1024)


class Code2Wav(Component):
    Settings = Code2WavSettings
    checkpoints = ("piper",)

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._voice = VoiceConfig(setup.checkpoints["piper"])
        weights = VoiceWeights(setup.checkpoints["piper"], setup.dtype, setup.device)
        self._channels = weights.tensor("enc_p.proj.bias").numel() // 2
        self._vocoder = Vocoder(weights, setup.dtype)
        self.engine = setup.batched_engine(self._vocoder)
        self._buckets = Buckets.up_to(self.windows().size + 2 * self._vocoder.reach, step=12)

    @classmethod
    def estimate(cls, setup: Setup) -> Memory:
        parameters = 14.3e6 if VoiceConfig(setup.checkpoints["piper"]).quality == "high" else 1.7e6
        return Memory(int(parameters * setup.dtype.itemsize))

    def warm_up(self) -> Iterator[Job]:
        for size in self._buckets:
            yield self.engine.run(
                *self._buckets.pad(torch.zeros(size, self._channels)), self._voice.speaker(None)
            )

    def windows(self) -> Ramp:
        first = self.settings.first_frames
        reach = self._vocoder.reach
        return Ramp(first, max(first, self.settings.max_frames), left=reach, right=reach)

    @op()
    def decode(
        self, call: Call, window: Chunk, peak: float
    ) -> Generator[Any, Tensor, Tensor | Items]:
        padded = self._buckets.pad(torch.stack(window.items))
        samples = yield self.engine.run(*padded, self._voice.speaker(call.params.voice))
        hop = self._vocoder.hop
        samples = yield self.engine.fetch(
            samples[window.left * hop : (len(window.items) - window.right) * hop]
        )
        if not window.left:  # an utterance's first window, as one with no look-ahead is its last
            call.state["resampler"] = soxr.ResampleStream(self._voice.rate, OUTPUT_RATE, 1)
            call.state["leveller"] = Leveller(peak)
        resampled = call.state["resampler"].resample_chunk(samples.numpy(), last=not window.right)
        return torch.from_numpy(call.state["leveller"](resampled)) if len(resampled) else Items()
