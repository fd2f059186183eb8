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
_EXTRA_FRAMES_PER_DIGIT = 4
_SAMPLING_PARAMS = ("temperature", "top_k", "top_p", "repetition_penalty")


class CodeModel:
    """A Llama whose head computes only the logits that can come next.

    Of the head's 157,000 rows, a step computes for each request the 4096 of its slot, and the one
    that ends speech.
    """

    def __init__(self, weights: Weights, config: Any) -> None:
        self._backbone = Backbone(weights, config)
        self.kv_shape = self._backbone.kv_shape
        vocabulary = self._backbone.vocabulary
        if vocabulary < _FIRST_AUDIO_ID + SLOTS * CODES:
            raise CheckpointError(
                f"The checkpoint has only {vocabulary} tokens, so it has none for audio."
            )

        head = "model.embed_tokens.weight" if self._backbone.tied else "lm_head.weight"
        shape = (vocabulary, config.hidden_size)
        self._codes = SwitchedLinear(
            weights, head, *shape, first=_FIRST_AUDIO_ID, choices=SLOTS, outputs=CODES
        )
        stop_row = weights.take(head, *shape, part=lambda rows: rows[_END_OF_SPEECH, None])
        self._stop = Linear(stop_row)
        weights.finish(ignore=UNUSED)

    def __call__(
        self, step: TokenStep, ids: Tensor, offsets: Tensor, slot: Tensor, may_stop: Tensor
    ) -> dict[str, Any]:
        hidden = self._backbone(step, ids + offsets)
        stop = torch.where(may_stop[:, None], self._stop(hidden), -torch.inf)
        logits = torch.cat((self._codes(hidden, slot), stop), 1)
        return {"token": step.sample(logits)}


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
    """The state that the token loop carries for one passage."""

    seed: int
    ids: list[Any]
    """The next step's input: the prompt, and then the last code."""
    context: KVContext | None = None
    written: int = 0
    seen: tuple[list[Any], ...] = ([],) * SLOTS
    """Each slot's codes so far."""


class Speaker(Component):
    """Runs Orpheus's Llama, which writes seven codes for each frame of speech."""

    Settings = SpeakerSettings
    checkpoints = ("llm",)
    shardable = True

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._tokenizer = load_tokenizer(setup, "llm", size=256)
        model = CodeModel(setup.weights("llm"), read_lm_config(setup.checkpoints["llm"]))
        self.engine = setup.autoregressive_engine(model, model.kv_shape)
        own = {voice.lower(): voice for voice in setup.settings.voices}
        # The model's own voices are listed first, and win over OpenAI's of the same name.
        self._voices = own | dict.fromkeys(OPENAI_VOICES, setup.settings.voices[0]) | own

    @classmethod
    def estimate(cls, setup: Setup) -> Memory:
        model = CodeModel(setup.weights("llm"), read_lm_config(setup.checkpoints["llm"]))
        return setup.memory(model.kv_shape)

    def facts(self) -> dict[str, Any]:
        return {"voices": list(self._voices)}

    def warm_up(self) -> Iterator[Job]:
        for rows in (24, 1):
            yield self._extend(_Passage(0, [0] * rows), self._default_sampling())

    def passages(self) -> Passages:
        return Passages(shortest=200, uncut=self.settings.passage_characters)

    @op()
    def unmark(self, call: Call, piece: Chunk) -> Generator[Any, Any, Items]:
        return (yield from strip_markup(call, piece))

    @op(outputs=2)
    def read(self, call: Call, passage: tuple[str, int]) -> tuple[list[int] | Items, int | Items]:
        """Returns a passage's prompt and its limit in codes, or nothing if it has no words."""
        text = " ".join(passage[0].split())
        if not any(map(str.isalnum, text)):
            return Items(), Items()

        voice = self._voices.get(call.params.voice, self.settings.voices[0])
        # Encoded in pieces, so that the text cannot spell out an audio token.
        pieces = _INSIDE_AN_AUDIO_TOKEN.split(f"{voice}: {text}")
        options = {"add_special_tokens": False, "split_special_tokens": True}
        ids = [token for piece in pieces for token in self._tokenizer.encode(piece, **options)]

        digits = sum(map(str.isdigit, text))
        frames = _SPARE_FRAMES + _FRAMES_PER_BYTE * len(text.encode())
        frames += _EXTRA_FRAMES_PER_DIGIT * digits
        return _BEFORE_TEXT + ids + _AFTER_TEXT, SLOTS * min(frames, self.settings.max_frames)

    @op(outputs=2)
    def prefill(
        self, call: Call, prompt: list[int]
    ) -> Generator[Job, Extended, tuple[list[int], KVContext | None]]:
        """Prefills all but the last token if decoding runs elsewhere, as `Writer.prefill` does."""
        if not call.hands_over:
            return prompt, None
        extended = yield self._extend(_Passage(0, prompt[:-1]), self._default_sampling())
        return prompt[-1:], extended.context

    @op()
    def begin(self, call: Call, ids: list[int], context: KVContext | None) -> _Passage:
        return _Passage(derive_seed(call.seed, call.index), ids, context)

    @op(outputs=3)
    def write(
        self, call: Call, state: _Passage
    ) -> Generator[Job, Extended, tuple[_Passage, Later[Any], Later[bool]]]:
        """Decodes one token.

        Returns the next state, the code (None if speech has ended), and whether speech has ended.
        """
        extended = yield self._extend(state, self._request_sampling(call))
        code = extended.sampled.item()

        slot = state.written % SLOTS
        seen = (*state.seen[:slot], remember(state.seen[slot], code), *state.seen[slot + 1 :])
        next_state = _Passage(state.seed, [code], extended.context, state.written + 1, seen)
        audio_code = code.map(lambda code: None if code == _STOP else code)
        return next_state, audio_code, code.map(_STOP.__eq__)

    def _request_sampling(self, call: Call) -> list[Any]:
        values = []
        for name in _SAMPLING_PARAMS:
            value = getattr(call.params, name)
            values.append(getattr(self.settings, name) if value is None else value)
        return values

    def _default_sampling(self) -> list[Any]:
        return [getattr(self.settings, name) for name in _SAMPLING_PARAMS]

    def _extend(self, state: _Passage, sampling_params: list[Any]) -> Job:
        slot = state.written % SLOTS
        if state.written:
            # The last code becomes a token id by the offset of its slot.
            last_slot = (state.written - 1) % SLOTS
            offsets = [_FIRST_AUDIO_ID + CODES * last_slot]
        else:
            offsets = [0] * len(state.ids)

        temperature, top_k, top_p, penalty = sampling_params
        return self.engine.extend(
            state.context,
            {"ids": state.ids, "offsets": offsets},
            once={"slot": slot, "may_stop": state.written > 0 and slot == 0},
            sampling=Sampling(state.seed, temperature, top_k, top_p, penalty, state.seen[slot]),
        )
