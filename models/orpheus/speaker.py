"""The node that writes a text's audio codes."""

import re
from collections.abc import Generator, Iterator
from typing import Any, NamedTuple

import torch
from pydantic import Field
from torch import Tensor

from streamflow import CheckpointError
from streamflow.checkpoints import Weights
from streamflow.chunk_policies import Chunk
from streamflow.engines import (
    Extended,
    Job,
    KVContext,
    Later,
    Sampling,
    TokenStep,
    derive_seed,
    remember,
)
from streamflow.graph import Items, op
from streamflow.layers import Linear, SwitchedLinear
from streamflow.model import OPENAI_VOICES, Call, Component, EngineSettings, Memory, Setup

from ..common.causal_lm import UNUSED, Backbone, read_lm_config
from ..common.chat_template import load_tokenizer
from ..common.reading import Passages, strip_markup
from .snac_decoder import CODES, SLOTS

_BEFORE_TEXT = [128259, 128000]
_AFTER_TEXT = [128009, 128260, 128261, 128257]
_END_OF_SPEECH = 128258
_FIRST_AUDIO_ID = 128266
_STOP = CODES
"""The end of speech is sampled as one more code."""
_INSIDE_AN_AUDIO_TOKEN = re.compile(r"(?<=<)(?=custom_token_)")
# Speech takes under a frame for each letter.
_SPARE_FRAMES = 36
_FRAMES_PER_BYTE = 2
_MORE_FOR_A_DIGIT = 4
_KNOBS = ("temperature", "top_k", "top_p", "repetition_penalty")


class CodeModel:
    """Of the head's 157,000 rows, a step computes for each request the 4096 of its slot, and the
    one that stops.
    """

    def __init__(self, weights: Weights, config: Any) -> None:
        self._backbone = Backbone(weights, config)
        self.kv_shape = self._backbone.kv_shape
        if (tokens := self._backbone.vocabulary) < _FIRST_AUDIO_ID + SLOTS * CODES:
            raise CheckpointError(
                f"The checkpoint has only {tokens} tokens, so it has none for audio."
            )
        head = (
            "model.embed_tokens.weight" if self._backbone.tied else "lm_head.weight",
            tokens,
            config.hidden_size,
        )
        self._codes = SwitchedLinear(
            weights, *head, first=_FIRST_AUDIO_ID, choices=SLOTS, outputs=CODES
        )
        self._stop = Linear(weights.take(*head, part=lambda rows: rows[_END_OF_SPEECH, None]))
        weights.finish(ignore=UNUSED)

    def __call__(
        self, step: TokenStep, ids: Tensor, offsets: Tensor, slot: Tensor, may_stop: Tensor
    ) -> dict[str, Any]:
        hidden = self._backbone(step, ids + offsets)
        stop = torch.where(may_stop[:, None], self._stop(hidden), -torch.inf)
        return {"token": step.sample(torch.cat((self._codes(hidden, slot), stop), 1))}


class SpeakerSettings(EngineSettings):
    temperature: float = Field(0.6, ge=0, le=2)
    top_k: int = Field(0, ge=0, lt=2**31)
    top_p: float = Field(0.8, gt=0, le=1)
    repetition_penalty: float = Field(1.3, ge=0.1, le=10)
    voices: tuple[str, ...] = Field(
        ("tara", "leah", "jess", "leo", "dan", "mia", "zac", "zoe"), min_length=1
    )
    passage_characters: int = Field(120, ge=0, le=300)
    max_frames: int = Field(2048, ge=1)


class _Passage(NamedTuple):
    seed: int
    ids: list[Any]
    """The next step's input: the prompt, and then the last code."""
    context: KVContext | None = None
    written: int = 0
    seen: tuple[list[Any], ...] = ([],) * SLOTS
    """Each slot's codes so far."""


class Speaker(Component):
    Settings = SpeakerSettings
    checkpoints = ("llm",)
    shardable = True

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._tokenizer = load_tokenizer(setup, "llm", size=256)
        model = CodeModel(setup.weights("llm"), read_lm_config(setup.checkpoints["llm"]))
        self.engine = setup.autoregressive_engine(model, model.kv_shape)
        own = {voice.lower(): voice for voice in setup.settings.voices}
        self._voices = own | dict.fromkeys(OPENAI_VOICES, setup.settings.voices[0]) | own

    @classmethod
    def estimate(cls, setup: Setup) -> Memory:
        model = CodeModel(setup.weights("llm"), read_lm_config(setup.checkpoints["llm"]))
        return setup.memory(model.kv_shape)

    def facts(self) -> dict[str, Any]:
        return {"voices": list(self._voices)}

    def warm_up(self) -> Iterator[Job]:
        for rows in (24, 1):
            yield self._extend(_Passage(0, [0] * rows), self._usual_knobs())

    def passages(self) -> Passages:
        return Passages(shortest=200, uncut=self.settings.passage_characters)

    @op()
    def unmark(self, call: Call, piece: Chunk) -> Generator[Any, Any, Items]:
        return (yield from strip_markup(call, piece))

    @op(outputs=2)
    def read(self, call: Call, passage: tuple[str, int]) -> tuple[Any, Any]:
        """The prompt, and the most codes that the passage may take."""
        text = " ".join(passage[0].split())
        if not any(map(str.isalnum, text)):
            return Items(), Items()
        pieces = _INSIDE_AN_AUDIO_TOKEN.split(
            f"{self._voices.get(call.params.voice, self.settings.voices[0])}: {text}"
        )
        options = {"add_special_tokens": False, "split_special_tokens": True}
        ids = [token for piece in pieces for token in self._tokenizer.encode(piece, **options)]
        frames = (
            _SPARE_FRAMES
            + _FRAMES_PER_BYTE * len(text.encode())
            + _MORE_FOR_A_DIGIT * sum(map(str.isdigit, text))
        )
        return _BEFORE_TEXT + ids + _AFTER_TEXT, SLOTS * min(frames, self.settings.max_frames)

    @op(outputs=2)
    def prefill(
        self, call: Call, prompt: list[int]
    ) -> Generator[Job, Extended, tuple[list[int], KVContext | None]]:
        """As `Writer.prefill`."""
        if not call.hands_over:
            return prompt, None
        return prompt[-1:], (
            yield self._extend(_Passage(0, prompt[:-1]), self._usual_knobs())
        ).context

    @op()
    def begin(self, call: Call, ids: list[int], context: KVContext | None) -> _Passage:
        return _Passage(derive_seed(call.seed, call.index), ids, context)

    @op(outputs=3)
    def write(
        self, call: Call, state: _Passage
    ) -> Generator[Job, Extended, tuple[_Passage, Later[Any], Later[bool]]]:
        """One token: the next state, the code unless speech has ended, and whether it has."""
        given = [(getattr(call.params, name), getattr(self.settings, name)) for name in _KNOBS]
        extended = yield self._extend(
            state, [default if value is None else value for value, default in given]
        )
        code = extended.sampled.item()
        slot = state.written % SLOTS
        seen = (*state.seen[:slot], remember(state.seen[slot], code), *state.seen[slot + 1 :])
        following = _Passage(state.seed, [code], extended.context, state.written + 1, seen)
        return (
            following,
            code.map(lambda code: None if code == _STOP else code),
            code.map(_STOP.__eq__),
        )

    def _usual_knobs(self) -> list[Any]:
        return [getattr(self.settings, name) for name in _KNOBS]

    def _extend(self, state: _Passage, knobs: list[Any]) -> Job:
        slot = state.written % SLOTS
        last_slot = (state.written - 1) % SLOTS
        offsets = [_FIRST_AUDIO_ID + CODES * last_slot] if state.written else [0] * len(state.ids)
        return self.engine.extend(
            state.context,
            {"ids": state.ids, "offsets": offsets},
            once={"slot": slot, "may_stop": state.written > 0 and slot == 0},
            sampling=Sampling(state.seed, *knobs, penalised=state.seen[slot]),  # type: ignore[misc]
        )
