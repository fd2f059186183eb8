"""The node that turns speech into text."""

import math
import re
from collections.abc import Generator, Iterator, Mapping
from typing import Any

import torch
from pydantic import Field
from torch import Tensor

from streamflow import CheckpointError, RequestError
from streamflow.checkpoints import read_config, read_json, read_tokenizer
from streamflow.engines import Buckets, Extended, Job, KVContext, TokenStep
from streamflow.graph import Items, op
from streamflow.model import AudioKind, Call, Component, EngineSettings, MediaPart, Memory, Setup

from .whisper import Whisper

INPUT_RATE = 16000
_WINDOW_SECONDS = 30
_SILENT_PEAK = 1e-3
_TRAILING_SILENCE_SECONDS = 2
_MOST_TOKENS_PER_SECOND = 10
# The same words twice running, or one word three times.
_STUTTER = re.compile(r"\b(\w+(?:\W+\w+)+)\W+\1\b|\b(\w+)(?:\W+\2\b){2}", re.IGNORECASE)

# Rows of the table that is added to the logits.
_ANY_WORD, _FIRST_WORD, _LANGUAGE = range(3)


class AudioParts:
    """Reads the media in one request's messages."""

    def __init__(self, facts: Mapping[str, Any]) -> None:
        self._seconds = 0.0

    def __call__(self, part: MediaPart) -> Tensor:
        if part.kind != "audio":
            raise RequestError(f"This model takes text and audio, and no {part.kind}.")
        kind = AudioKind(INPUT_RATE)
        samples = kind.read(part.data)
        self._seconds += len(samples) / INPUT_RATE
        if self._seconds > kind.max_seconds:
            raise RequestError(f"The messages' audio is longer than the limit of {kind.max_seconds:g} seconds.")
        return samples


class ListenerSettings(EngineSettings):
    kv_cache_tokens: int = Field(8192, ge=2048)
    shortest_window_seconds: int = Field(10, ge=5, le=_WINDOW_SECONDS)


class Listener(Component):
    Settings = ListenerSettings
    checkpoints = ("whisper",)

    def __init__(self, setup: Setup) -> None:
        from transformers import WhisperFeatureExtractor

        super().__init__(setup)
        folder = setup.checkpoints["whisper"]
        config = read_config(folder, ("whisper",))
        self._rules = read_json(folder / "generation_config.json")
        if not self._rules:
            raise CheckpointError(f"{folder} lacks generation_config.json, which gives Whisper's prompt.")
        self._languages = {tag.strip("<|>"): token for tag, token in self._rules.get("lang_to_id", {}).items()}
        self._tokenizer = read_tokenizer(folder)
        self._features = WhisperFeatureExtractor(feature_size=config.num_mel_bins)
        self._most_tokens = config.max_target_positions
        self._windows = Buckets([*range(setup.settings.shortest_window_seconds, _WINDOW_SECONDS, 5), _WINDOW_SECONDS])

        self._model = Whisper(setup.weights("whisper"), config)
        self.encoder = setup.batched_engine(self._model.encode)
        self.decoder = setup.autoregressive_engine(self._next_token, self._model.kv_shape)
        bias = torch.zeros(3, config.vocab_size)
        bias[:_LANGUAGE, self._rules.get("suppress_tokens") or []] = -torch.inf
        bias[_FIRST_WORD, self._rules.get("begin_suppress_tokens") or []] = -torch.inf
        bias[_LANGUAGE] = -torch.inf
        bias[_LANGUAGE, list(self._languages.values())] = 0
        self._bias = bias.to(setup.device)

    @classmethod
    def estimate(cls, setup: Setup) -> Memory:
        weights = setup.weights("whisper")
        model = Whisper(weights, read_config(setup.checkpoints["whisper"], ("whisper",)))
        return Memory(weights.bytes_taken, setup.cache_bytes(model.kv_shape))

    def facts(self) -> dict[str, Any]:
        return {"languages": list(self._languages) or ["en"]}

    def warm_up(self) -> Iterator[Job]:
        # One window: the others take so long that a first use adds little to them.
        yield self.encoder.run(self._mel(torch.zeros(INPUT_RATE), self._windows.fit(0)))
        layers, heads, size, _ = self._model.kv_shape
        heard = KVContext.from_tensor(torch.zeros(layers, 16, 2, heads, size))
        yield self.decoder.extend(None, {"ids": [0]}, once={"rule": _ANY_WORD}, cross=heard)

    @op()
    def divide(self, call: Call, pieces: list[Tensor]) -> Items:
        """Passages that fit the window, cut where it is quietest. Silent ones go: Whisper would invent words."""
        rest, passages = torch.cat(pieces), []
        longest, tenth = _WINDOW_SECONDS * INPUT_RATE, INPUT_RATE // 10
        while len(rest) > longest:
            earliest = longest * 2 // 3
            quietest = int(rest[earliest:longest].view(-1, tenth).square().sum(1).argmin())
            cut = earliest + quietest * tenth + tenth // 2
            passages.append(rest[:cut])
            rest = rest[cut:]
        return Items(passage for passage in [*passages, rest] if len(passage) and passage.abs().max() > _SILENT_PEAK)

    @op(outputs=3)
    def encode(
        self, call: Call, passage: Tensor, hurried: bool
    ) -> Generator[Job, Any, tuple[list[int], KVContext, int]]:
        """The decoder's prompt, what it will attend to, and the most tokens that it may write."""
        seconds = math.ceil(len(passage) / INPUT_RATE)
        window = self._windows.fit(
            min(seconds + _TRAILING_SILENCE_SECONDS, _WINDOW_SECONDS) if hurried else _WINDOW_SECONDS
        )
        heard = KVContext.from_tensor((yield self.encoder.run(self._mel(passage, window))))
        prompt = [self._rules["decoder_start_token_id"]]
        if self._languages:
            language = self._languages.get(call.params.language)
            if language is None:
                language = (
                    yield self.decoder.extend(None, {"ids": prompt}, once={"rule": _LANGUAGE}, cross=heard)
                ).token
            prompt += [language, self._rules["task_to_id"]["transcribe"]]
        prompt.append(self._rules["no_timestamps_token_id"])
        limit = self._most_tokens - len(prompt)
        return prompt, heard, min(limit, (seconds + 1) * _MOST_TOKENS_PER_SECOND) if window < _WINDOW_SECONDS else limit

    @op(outputs=4)
    def decode(
        self, call: Call, ids: list[int], context: KVContext | None, heard: KVContext
    ) -> Generator[Job, Extended, tuple[Any, ...]]:
        """One greedy token: the next ids and context, the token unless it ends the passage, and whether it does."""
        rule = _ANY_WORD if context else _FIRST_WORD
        extended = yield self.decoder.extend(context, {"ids": ids}, once={"rule": rule}, cross=heard)
        token = extended.token
        stop = token == self._rules["eos_token_id"]
        return [token], extended.context, None if stop else token, stop

    @op(outputs=2)
    def spell(self, call: Call, tokens: list[int], limit: int) -> tuple[str, bool]:
        """A passage's text, and whether it looks like the decoder going round in circles."""
        text = self._tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        return text, len(tokens) >= limit or bool(_STUTTER.search(text))

    def _mel(self, samples: Tensor, seconds: int) -> Tensor:
        features = self._features(samples.numpy(), sampling_rate=INPUT_RATE, max_length=seconds * INPUT_RATE)
        return torch.from_numpy(features["input_features"][0]).T

    def _next_token(self, step: TokenStep, ids: Tensor, rule: Tensor) -> dict[str, Tensor]:
        return {"token": step.sample(self._model.logits(step, ids) + self._bias.index_select(0, rule))}
