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
from streamflow.engines import Buckets, Extended, Job, KVContext, Sampling, TokenStep
from streamflow.graph import Items, op
from streamflow.model import CONTEXT_FULL, AudioKind, Call, Component, EngineSettings, MediaPart, Memory, Setup

from ..common.params import language_names
from ..common.words import Odds, Word, sampled_word
from .params import TranscribeParams
from .whisper import Whisper

INPUT_RATE = 16000
_WINDOW_SECONDS = 30
_SILENT_PEAK = 1e-3
_TRAILING_SILENCE_SECONDS = 2
_MOST_TOKENS_PER_SECOND = 10
_PLAINLY = TranscribeParams()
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
            raise RequestError(
                f"The messages' audio is longer than the limit of {kind.max_seconds:g} seconds.", code=CONTEXT_FULL
            )
        return samples


class ListenerSettings(EngineSettings):
    kv_cache_tokens: int = Field(8192, ge=2048)
    shortest_window_seconds: int = Field(10, ge=5, le=_WINDOW_SECONDS)


class Listener(Component):
    Settings = ListenerSettings
    checkpoints = ("whisper",)
    shardable = True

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
        model = Whisper(setup.weights("whisper"), read_config(setup.checkpoints["whisper"], ("whisper",)))
        return setup.memory(model.kv_shape)

    def facts(self) -> dict[str, Any]:
        names = language_names()
        return {"languages": {code: names.get(code, code) for code in self._languages or ["en"]}}

    def warm_up(self) -> Iterator[Job]:
        # One window: the others take so long that a first use adds little to them.
        yield self.encoder.run(self._mel(torch.zeros(INPUT_RATE), self._windows.fit(0)))
        layers, heads, size, _ = self._model.kv_shape
        heard = KVContext.from_tensor(torch.zeros(layers, 16, 2, heads, size))
        for rows in (4, 1):
            yield self.decoder.extend(None, {"ids": [0] * rows}, once={"rule": _ANY_WORD}, cross=heard)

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

    @op(outputs=4)
    def encode(
        self, call: Call, passage: Tensor, hurried: bool
    ) -> Generator[Job, Any, tuple[list[int], KVContext, int, str]]:
        """The decoder's prompt, what it will attend to, the most tokens that it may write, and the language."""
        seconds = math.ceil(len(passage) / INPUT_RATE)
        window = self._windows.fit(
            min(seconds + _TRAILING_SILENCE_SECONDS, _WINDOW_SECONDS) if hurried else _WINDOW_SECONDS
        )
        heard = KVContext.from_tensor((yield self.encoder.run(self._mel(passage, window))))
        prompt, language = [self._rules["decoder_start_token_id"]], call.params.language
        if self._languages:
            if language is None:
                guessed = yield self.decoder.extend(None, {"ids": prompt}, once={"rule": _LANGUAGE}, cross=heard)
                (guess,) = yield guessed.sampled
                language = next(code for code, token in self._languages.items() if token == guess)
            prompt += [self._languages[language], self._rules["task_to_id"]["transcribe"]]
        prompt = [*self._hint(call), *prompt, self._rules["no_timestamps_token_id"]]
        limit = self._most_tokens - len(prompt)
        if window < _WINDOW_SECONDS:
            limit = min(limit, (seconds + 1) * _MOST_TOKENS_PER_SECOND)
        return prompt, heard, limit, language or "en"

    @op(outputs=4)
    def decode(
        self, call: Call, ids: list[Any], context: KVContext | None, heard: KVContext
    ) -> Generator[Job, Extended, tuple[Any, ...]]:
        """One token: the next ids and context, its `Word` unless it ends the passage, and whether it does."""
        options, once = _options(call), {"rule": _ANY_WORD if context else _FIRST_WORD}
        sampling = Sampling(call.seed, options.temperature or 0)
        extended = yield self.decoder.extend(context, {"ids": ids}, once=once, cross=heard, sampling=sampling)
        token, is_end = extended.sampled.item(), self._rules["eos_token_id"].__eq__
        word = sampled_word(self.decoder, extended, is_end, self._tokenizer.backend_tokenizer, options.logprobs)
        return [token], extended.context, word, token.map(is_end)

    @op(outputs=3)
    def spell(self, call: Call, words: list[Word], limit: int) -> tuple[str, list[Odds], bool]:
        """A passage's text, its tokens' odds, and whether it looks like the decoder going round in circles."""
        tokens = [token for token, _ in words]
        text = self._tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        return text, [odds for _, odds in words if odds], len(tokens) >= limit or bool(_STUTTER.search(text))

    def _hint(self, call: Call) -> list[int]:
        """The request's prompt, as the text that came before. It may take up to half of the decoder's context."""
        if not (text := (_options(call).prompt or "").strip()):
            return []
        ids = self._tokenizer.encode(f" {text}", add_special_tokens=False, split_special_tokens=True, verbose=False)
        words = [token for token in ids if token < self._rules["eos_token_id"]]  # timestamps do not count as special
        return [self._tokenizer.convert_tokens_to_ids("<|startofprev|>"), *words[1 - self._most_tokens // 2 :]]

    def _mel(self, samples: Tensor, seconds: int) -> Tensor:
        features = self._features(samples.numpy(), sampling_rate=INPUT_RATE, max_length=seconds * INPUT_RATE)
        return torch.from_numpy(features["input_features"][0]).T

    def _next_token(self, step: TokenStep, ids: Tensor, rule: Tensor) -> dict[str, Tensor]:
        logits = self._model.logits(step, ids) + self._bias.index_select(0, rule)
        return {"token": step.sample(logits), "logits": logits}


def _options(call: Call) -> TranscribeParams:
    """In a conversation, the temperature and the logprobs are the reply's."""
    return call.params if isinstance(call.params, TranscribeParams) else _PLAINLY
