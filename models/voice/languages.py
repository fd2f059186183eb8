"""Choosing the language of each part of a passage, from Whisper's odds."""

import itertools
import math
import statistics
from typing import NamedTuple

from .passages import Passage, join

SECONDS_TO_TELL_A_LANGUAGE = 1.2

_SECONDS_TO_TELL_WELL = 4
_ODDS_TO_CHANGE = 4
_ODDS_TO_CHANGE_BRIEFLY = 10
_SURE = 0.9
_MIN_PROBABILITY = 1e-6
_MIN_SIMILARITY = 0.55  # beside certain English, a part with under 30% for English stands apart

Odds = dict[str, float]
"""The probability of each language, by its code."""


class _Run(NamedTuple):
    """Neighbouring parts that sound like one language."""

    parts: list[Passage]
    odds: list[Odds]


def choose_language(odds: Odds, likely: str | None, passage: Passage) -> str:
    """The `likely` one, unless the speech is clearly in another.

    The shorter it is, the clearer it must be.
    """
    best = _most_likely(odds)
    if likely is None or likely not in odds:
        return best
    if passage.speech_seconds < SECONDS_TO_TELL_A_LANGUAGE and odds[best] < _SURE:
        return likely
    needed = (
        _ODDS_TO_CHANGE_BRIEFLY
        if passage.speech_seconds < _SECONDS_TO_TELL_WELL
        else _ODDS_TO_CHANGE
    )
    return best if odds[best] > needed * odds[likely] else likely


def join_by_language(parts: list[Passage], odds: list[Odds], likely: str | None) -> list[Passage]:
    """Joins neighbours that are in one language, which becomes their `likely_language`."""
    likely = likely or _most_likely(_mean(odds))
    passages = []
    for run in _similar_runs(parts, odds):
        passage = join(run.parts)
        language = choose_language(_mean(run.odds), likely, passage)
        passages.append(passage.likely_in(language))
    return passages


def log_odds(odds: Odds, language: str, other: str) -> float:
    return math.log((odds[language] + _MIN_PROBABILITY) / (odds[other] + _MIN_PROBABILITY))


def _similar_runs(parts: list[Passage], odds: list[Odds]) -> list[_Run]:
    """The most similar neighbours are merged first, so that an unclear part goes to the side that
    it is more like.
    """
    runs = [_Run([part], [each]) for part, each in zip(parts, odds, strict=True)]
    while len(runs) > 1:
        similarities = [_similarity(first, second) for first, second in itertools.pairwise(runs)]
        if max(similarities) < _MIN_SIMILARITY:
            break
        index = similarities.index(max(similarities))
        first, second = runs[index : index + 2]
        runs[index : index + 2] = [_Run(first.parts + second.parts, first.odds + second.odds)]
    return runs


def _similarity(first: _Run, second: _Run) -> float:
    """The Bhattacharyya coefficient of their odds: 1 if those are equal, and 0 if they share no
    language.
    """
    one = _mean(first.odds)
    other = _mean(second.odds)
    return sum(math.sqrt(one[code] * other[code]) for code in one)


def _mean(odds: list[Odds]) -> Odds:
    return {code: statistics.fmean([each[code] for each in odds]) for code in odds[0]}


def _most_likely(odds: Odds) -> str:
    return max(odds, key=odds.__getitem__)
