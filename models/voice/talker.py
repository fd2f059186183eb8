"""The node that turns text into the frames of speech."""

import itertools
import re
from collections.abc import Generator, Iterator
from typing import Any

import torch
from pydantic import Field
from torch import Tensor

from streamflow.chunk_policies import Chunk, Clauses, Ramp
from streamflow.engines import Buckets, Job, derive_seed
from streamflow.graph import Items, op
from streamflow.model import Call, Component, Memory, NodeSettings, Setup

from ..common.spoken import in_english_words, without_markup
from .piper_voice import VoiceConfig, VoiceWeights
from .vits_audio import Flow
from .vits_text import TextModel

_MOST_PHONEMES = 400  # attention is quadratic, and digits or emoji can swell a short clause to thousands
_MOST_FRAMES_PER_PHONEME = 400
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x1f\x7f]")


class TalkerSettings(NodeSettings):
    first_frames: int = Field(48, ge=1, le=1024)
    max_frames: int = Field(384, ge=1, le=1024)
    first_clause_characters: int = Field(24, ge=1, le=300)


class Talker(Component):
    Settings = TalkerSettings
    checkpoints = ("piper",)

    def __init__(self, setup: Setup) -> None:
        from piper import PiperConfig, PiperVoice

        super().__init__(setup)
        self._voice = VoiceConfig(setup.checkpoints["piper"])
        self._piper = PiperVoice(session=None, config=PiperConfig.from_dict(self._voice.json))  # only to phonemise
        self._piper.phonemize("a")
        # Durations are rounded up, so low precision would change the rhythm.
        weights = VoiceWeights(setup.checkpoints["piper"], torch.float32, setup.device)
        self._channels = weights.tensor("enc_p.proj.bias").numel() // 2
        self._flow = Flow(VoiceWeights(setup.checkpoints["piper"], setup.dtype, setup.device), setup.dtype)
        self.text_engine = setup.batched_engine(TextModel(weights))
        self.flow_engine = setup.batched_engine(self._flow)
        self._text_buckets = Buckets.up_to(448, step=32)
        self._flow_buckets = Buckets.up_to(self.windows().size + 2 * self._flow.reach, step=32)

    @classmethod
    def estimate(cls, setup: Setup) -> Memory:
        parameters = 3.5e6 if VoiceConfig(setup.checkpoints["piper"]).quality == "x_low" else 14e6
        return Memory(int(parameters / 2 * (4 + setup.dtype.itemsize)))

    def facts(self) -> dict[str, Any]:
        return {"voices": list(self._voice.speakers)}

    def warm_up(self) -> Iterator[Job]:
        speaker = self._voice.speaker(None)
        for size in self._text_buckets:
            yield self.text_engine.run(*self._text_buckets.pad(torch.zeros(size).long()), torch.zeros(size, 2), speaker)
        for size in self._flow_buckets:
            yield self.flow_engine.run(*self._flow_buckets.pad(torch.zeros(size, self._channels)), speaker)

    def clauses(self) -> Clauses:
        """A pause in mid-phrase costs some prosody, and here the text is seldom what speech is waiting for."""
        return Clauses(shortest=80)

    def hurried_clauses(self) -> Clauses:
        return Clauses(longest=120, first_longest=self.settings.first_clause_characters)

    def windows(self) -> Ramp:
        first, reach = self.settings.first_frames, self._flow.reach
        return Ramp(first, max(first, self.settings.max_frames), left=reach, right=reach)

    @op(outputs=2)
    def pronounce(self, call: Call, clause: str) -> tuple[Items, Items]:
        """For each utterance in the clause, its phoneme ids, and about where in the whole text it ends."""
        text = _CONTROL_CHARACTERS.sub(" ", without_markup(clause)).strip()
        if self._piper.config.espeak_voice.startswith("en"):
            text = in_english_words(text)
        if clause.endswith(" ") and text[-1:].isalnum():
            text += ","  # cut in mid-sentence, so the voice should not fall
        utterances = []
        for phonemes in self._piper.phonemize(text):
            while any(map(str.isalpha, "".join(phonemes))):
                spaces = [index for index, phoneme in enumerate(phonemes[:_MOST_PHONEMES]) if phoneme == " "]
                cut = spaces[-1] + 1 if spaces and len(phonemes) > _MOST_PHONEMES else _MOST_PHONEMES
                utterances.append(self._piper.phonemes_to_ids(phonemes[:cut]))
                phonemes = phonemes[cut:]
        start, ends = call.state.get("characters", 0), list(itertools.accumulate(map(len, utterances)))
        call.state["characters"] = start + len(clause)
        return Items(utterances), Items(start + len(clause) * end // ends[-1] for end in ends)

    @op()
    def time(self, call: Call, characters: int, frames: Tensor) -> dict[str, float]:
        """By when the speech will have got through so many characters."""
        call.state["frames"] = count = call.state.get("frames", 0) + len(frames)
        return {"characters": characters, "seconds": count * self._piper.config.hop_length / self._voice.rate}

    @op()
    def pace(self, call: Call, ids: list[int]) -> Generator[Any, Any, Tensor]:
        """An utterance's frames, [frames, channels], drawn from the prior that its phonemes give."""
        config, noisy = self._piper.config, call.params.temperature != 0
        generator = torch.Generator().manual_seed(derive_seed(call.seed, call.index))
        noise = torch.randn(len(ids), 2, generator=generator) * config.noise_w_scale * noisy
        padded_ids, real = self._text_buckets.pad(torch.tensor(ids))
        speaker = self._voice.speaker(call.params.voice)
        mean, spread, frames = yield self.text_engine.run(padded_ids, real, self._text_buckets.pad(noise)[0], speaker)
        frames = yield self.text_engine.fetch(frames[: len(ids)])
        frames = frames.clamp(max=_MOST_FRAMES_PER_PHONEME) * (config.length_scale / call.params.speed)
        phoneme_of_frame = self.text_engine.upload(torch.repeat_interleave(frames.ceil().long()))
        noise = torch.randn(len(phoneme_of_frame), self._channels, generator=generator) * config.noise_scale * noisy
        return torch.addcmul(mean[phoneme_of_frame], spread[phoneme_of_frame], self.text_engine.upload(noise))

    @op()
    def flow(self, call: Call, window: Chunk) -> Generator[Job, Tensor, Tensor]:
        padded = self._flow_buckets.pad(torch.stack(window.items))
        frames = yield self.flow_engine.run(*padded, self._voice.speaker(call.params.voice))
        return frames[window.left : len(window.items) - window.right]
