"""The node that turns speech into text."""

import math
from collections.abc import Generator, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from streamflow import RequestError
from streamflow.checkpoints import read_config, read_tokenizer
from streamflow.engines import Buckets, Job, KVContext, Sampling, TokenStep, offload
from streamflow.graph import Items, op
from streamflow.model import (
    CONTEXT_FULL,
    AudioKind,
    Call,
    Component,
    EngineSettings,
    MediaPart,
    Memory,
    Setup,
)

from ..common.params import language_names
from ..common.words import Word, sampled_word
from .doubts import find_doubt, is_invented, length_before_loop
from .languages import SECONDS_TO_TELL_A_LANGUAGE, choose_language, join_by_language, log_odds
from .params import TranscribeParams
from .passages import (
    INPUT_RATE,
    WINDOW_SECONDS,
    Passage,
    either_side,
    find_passages,
    join,
    nearby_cuts,
    sentences,
)
from .whisper import Whisper
from .whisper_prompt import WhisperTokens

_TRAILING_SILENCE_SECONDS = 2
_WINDOW_STEP_SECONDS = 5
# English takes about 4 tokens a second, and some scripts over 20. A short window's overrun is
# redone in full.
_MAX_TOKENS_PER_SECOND = 30
_MAX_HURRIED_TOKENS_PER_SECOND = 10
_MAX_SECONDS_FOR_ONE_GUESS = 4.5
_PLAINLY = TranscribeParams()

# Rows of the table that is added to the logits.
_ANY_WORD, _FIRST_WORD, _ANY_TOKEN = range(3)

Attempt = dict[str, Any]
"""How to decode: whether `hurried`, at what `temperature`, and the `likely_language`."""


class _Guess(NamedTuple):
    """What the decoder makes of a passage before it writes."""

    languages: dict[str, float]
    no_speech: float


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
                f"The messages' audio is longer than the limit of {kind.max_seconds:g} seconds.",
                code=CONTEXT_FULL,
            )
        return samples


class ListenerSettings(EngineSettings):
    kv_cache_tokens: int = Field(8192, ge=2048)
    shortest_window_seconds: int = Field(10, ge=5, le=WINDOW_SECONDS)


class Listener(Component):
    Settings = ListenerSettings
    checkpoints = ("whisper",)
    shardable = True

    def __init__(self, setup: Setup) -> None:
        from transformers import WhisperFeatureExtractor

        super().__init__(setup)
        folder = setup.checkpoints["whisper"]
        config = read_config(folder, ("whisper",))
        self._tokens = WhisperTokens(folder)
        self._tokenizer = read_tokenizer(folder)
        self._features = WhisperFeatureExtractor(feature_size=config.num_mel_bins)
        self._most_tokens = config.max_target_positions
        passages_in_cache = setup.settings.kv_cache_tokens // (
            config.max_source_positions + self._most_tokens
        )
        # The room that is left is for a conversation's turn.
        self._passages_at_once = max(passages_in_cache - 1, 1)
        shortest = setup.settings.shortest_window_seconds
        self._windows = Buckets(
            [*range(shortest, WINDOW_SECONDS, _WINDOW_STEP_SECONDS), WINDOW_SECONDS]
        )

        self._model = Whisper(setup.weights("whisper"), config)
        self.encoder = setup.batched_engine(self._model.encode)
        self.decoder = setup.autoregressive_engine(self._next_token, self._model.kv_shape)
        bias = torch.zeros(3, config.vocab_size)
        bias[:_ANY_TOKEN, self._tokens.suppressed] = -torch.inf
        bias[_FIRST_WORD, self._tokens.suppressed_at_first] = -torch.inf
        self._bias = bias.to(setup.device)

    @classmethod
    def estimate(cls, setup: Setup) -> Memory:
        model = Whisper(
            setup.weights("whisper"), read_config(setup.checkpoints["whisper"], ("whisper",))
        )
        return setup.memory(model.kv_shape)

    def facts(self) -> dict[str, Any]:
        names = language_names()
        languages = {code: names.get(code, code) for code in self._tokens.languages or ["en"]}
        return {"languages": languages, "passages_at_once": self._passages_at_once}

    def warm_up(self) -> Iterator[Job]:
        # One window: the others take so long that a first use adds little to them.
        yield self.encoder.run(self._mel(np.zeros(INPUT_RATE, np.float32), self._windows.fit(0)))
        layers, heads, size, _ = self._model.kv_shape
        heard = KVContext.from_tensor(torch.zeros(layers, 16, 2, heads, size))
        for rows in (4, 1):
            yield self.decoder.extend(
                None, {"ids": [0] * rows}, once={"rule": _ANY_WORD}, cross=heard
            )

    @op()
    def divide(
        self, call: Call, pieces: list[Tensor], attempt: Attempt
    ) -> Generator[Any, Any, Items]:
        """The passages that have speech."""
        passages = yield offload(
            lambda: find_passages(torch.cat(pieces).numpy(), attempt["likely_language"])
        )
        return Items(passages)

    @op()
    def separate_languages(self, call: Call, passage: Passage) -> Generator[Any, Any, Items]:
        """Whisper writes a passage in one language, and translates or skips the rest.

        So cut where that changes.
        """
        if self._fixed_language(call):
            return Items([passage])
        parts = sentences(passage, SECONDS_TO_TELL_A_LANGUAGE, _MAX_SECONDS_FOR_ONE_GUESS)
        if len(parts) == 1:
            return Items([passage])
        odds = []
        for part in parts:
            odds.append((yield from self._language_odds(part)))
        runs = yield offload(join_by_language, parts, odds, passage.likely_language)
        for index in range(len(runs) - 1):
            runs[index : index + 2] = yield from self._cut_at_change(runs[index], runs[index + 1])
        return Items(runs)

    @op(outputs=4)
    def encode(
        self, call: Call, passage: Passage, attempt: Attempt
    ) -> Generator[Any, Any, tuple[list[int], KVContext, int, tuple[str, float]]]:
        """The decoder's prompt, what it will attend to, its most tokens, and the language and odds
        of no speech.
        """
        seconds = math.ceil(passage.seconds)
        window = WINDOW_SECONDS
        if attempt["hurried"]:
            window = self._windows.fit(min(seconds + _TRAILING_SILENCE_SECONDS, WINDOW_SECONDS))
        heard = yield from self._encode(passage, window)
        guess = yield from self._guess(heard)
        language = self._fixed_language(call) or choose_language(
            guess.languages, passage.likely_language, passage
        )
        prompt = [*self._hint(call), *self._tokens.prompt(language)]
        rate = _MAX_HURRIED_TOKENS_PER_SECOND if window < WINDOW_SECONDS else _MAX_TOKENS_PER_SECOND
        limit = min(self._most_tokens - len(prompt), (seconds + 1) * rate)
        return prompt, heard, limit, (language, guess.no_speech)

    @op(outputs=4)
    def decode(
        self,
        call: Call,
        ids: list[Any],
        context: KVContext | None,
        heard: KVContext,
        attempt: Attempt,
    ) -> Generator[Job, Any, tuple[Any, ...]]:
        """One token: the next ids and context, its `Word` unless it ends the passage, and whether
        it does.
        """
        once = {"rule": _ANY_WORD if context else _FIRST_WORD}
        sampling = Sampling(call.seed, attempt["temperature"])
        extended = yield self.decoder.extend(
            context, {"ids": ids}, once=once, cross=heard, sampling=sampling
        )
        token = extended.sampled.item()
        is_end = self._tokens.ends.__contains__
        # `judge` needs each word's odds, whether or not they were asked for.
        others = _options(call).logprobs or 0
        word = sampled_word(
            self.decoder, extended, is_end, self._tokenizer.backend_tokenizer, others
        )
        return [token], extended.context, word, token.map(is_end)

    @op()
    def judge(
        self,
        call: Call,
        words: list[Word],
        passage: Passage,
        limit: int,
        guessed: tuple[str, float],
    ) -> Generator[Any, Any, Items]:
        """A passage's `text`, `odds` and `language`, and any `doubt` about them.

        Nothing, if it was not speech.
        """
        language, no_speech = guessed
        tokens = [token for token, _ in words]
        odds = [each for _, each in words if each]
        if is_invented(passage, no_speech, [each["logprob"] for each in odds]):
            return Items([])
        doubt = yield offload(find_doubt, passage, self._text(tokens), len(tokens) >= limit)
        if doubt:
            doubt["samples"] = passage.samples
        kept = length_before_loop(tokens) if doubt and doubt["fault"] == "overrun" else len(tokens)
        return Items(
            [
                {
                    "text": self._text(tokens[:kept]),
                    "odds": odds[:kept],
                    "language": language,
                    "doubt": doubt,
                }
            ]
        )

    def _fixed_language(self, call: Call) -> str | None:
        """None if it is to be detected."""
        return (
            (call.params.language or self._tokens.own_language) if self._tokens.languages else "en"
        )

    def _encode(self, passage: Passage, seconds: int) -> Generator[Any, Any, KVContext]:
        mel = yield offload(self._mel, passage.samples, seconds)
        return KVContext.from_tensor((yield self.encoder.run(mel)))

    def _guess(self, heard: KVContext) -> Generator[Any, Any, _Guess]:
        rows = {"ids": [self._tokens.start]}
        extended = yield self.decoder.extend(None, rows, once={"rule": _ANY_TOKEN}, cross=heard)
        logits = (yield self.decoder.fetch(extended.outputs["logits"])).float()
        languages = self._tokens.languages
        odds = logits[list(languages.values())].softmax(0).tolist()
        return _Guess(
            dict(zip(languages, odds, strict=True)),
            logits.softmax(0)[self._tokens.no_speech].item(),
        )

    def _language_odds(self, part: Passage) -> Generator[Any, Any, dict[str, float]]:
        window = math.ceil(part.seconds / _WINDOW_STEP_SECONDS) * _WINDOW_STEP_SECONDS
        heard = yield from self._encode(part, window)
        guess = yield from self._guess(heard)
        return guess.languages

    def _cut_at_change(self, first: Passage, second: Passage) -> Generator[Any, Any, list[Passage]]:
        """Where no pause marks a change of language, the cut moves to where the two sides differ
        most.
        """
        earlier = first.likely_language
        later = second.likely_language
        assert earlier and later
        both = join([first, second])
        cuts = yield offload(nearby_cuts, both, len(first.speech))
        if earlier == later or len(cuts) == 1:
            return [first, second]
        scores = {}
        for cut in cuts:
            before, after = either_side(both, cut, SECONDS_TO_TELL_A_LANGUAGE)
            odds_before = yield from self._language_odds(before)
            odds_after = yield from self._language_odds(after)
            scores[cut] = log_odds(odds_before, earlier, later) + log_odds(
                odds_after, later, earlier
            )
        first, second = both.cut_at([max(scores, key=scores.__getitem__)])
        return [first.likely_in(earlier), second.likely_in(later)]

    def _hint(self, call: Call) -> list[int]:
        """The request's prompt, as the text that came before.

        It may take up to half of the decoder's context.
        """
        if not (text := (_options(call).prompt or "").strip()):
            return []
        ids = self._tokenizer.encode(
            f" {text}", add_special_tokens=False, split_special_tokens=True, verbose=False
        )
        first_special = self._tokenizer.convert_tokens_to_ids("<|endoftext|>")
        # Timestamps do not count as special.
        words = [token for token in ids if token < first_special]
        return [
            self._tokenizer.convert_tokens_to_ids("<|startofprev|>"),
            *words[1 - self._most_tokens // 2 :],
        ]

    def _text(self, tokens: list[int]) -> str:
        return str(
            self._tokenizer.decode(
                tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False
            )
        )

    def _mel(self, samples: Any, seconds: int) -> Tensor:
        features = self._features(
            samples, sampling_rate=INPUT_RATE, max_length=seconds * INPUT_RATE
        )
        return torch.from_numpy(features["input_features"][0]).T

    def _next_token(self, step: TokenStep, ids: Tensor, rule: Tensor) -> dict[str, Tensor]:
        logits = self._model.logits(step, ids) + self._bias.index_select(0, rule)
        return {"token": step.sample(logits), "logits": logits}


def _options(call: Call) -> TranscribeParams:
    """In a conversation, the logprobs are the reply's."""
    return call.params if isinstance(call.params, TranscribeParams) else _PLAINLY
