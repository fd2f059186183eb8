"""Cutting a stream of characters where a speaker would pause."""

import re
from collections.abc import Sequence
from typing import Any

from ..errors import GraphError
from .base import Backlog, Chunk, ChunkPolicy, Cut

# A Latin mark counts only before white space, which keeps 3.14, 1,000 and 10:30 whole. CJK marks
# need none.
_PAUSE = re.compile(
    r"""(?P<stop> [.!?\u2026\u0964\u061f] ["'\u201d\u2019)\]*_`]* \s | [\u3002\uff01\uff1f\n] )
      | (?P<comma> [,;:\u2014\u060c] ["'\u201d\u2019)\]*_`]* \s | [\uff0c\uff1b\uff1a\u3001] )
      | \s""",
    re.VERBOSE,
)
_LETTER_OR_DIGIT = re.compile(r"[^\W_]")
# A full stop after a title, an initial, a dotted abbreviation or a list number ends no sentence.
_NOT_A_STOP = re.compile(
    r"(?:\b(?:Mr|Mrs|Ms|Dr|Prof|Sr|Jr|St|Mt|Ft|Gen|Gov|Sen|Rep|Rev|Hon|Capt|Col|Lt|Sgt|Pres"
    r"|Inc|Ltd|Fig|vs|approx|cf|[A-HJ-Z])"
    r"|\b[A-Za-z]\.[A-Za-z]"
    r"|^\s*\d{1,2})\. $"
)
# After these, a full stop ends a sentence only if a capital follows: "No. 1", but "No. I did not."
_MAYBE_A_STOP = re.compile(
    r"(?:\b(?i:jan|feb|apr|jun|jul|aug|sept?|oct|nov|dec|mon|tues?|thu|thurs?|fri"
    r"|nos?|vols?|ch|chap|para|sec|pp?|pt|eq|op|ref|ver|rm|ext|ste|tel|est|ca?|etc"
    r"|ave|blvd|rd|ln|ct|hwy|dept|corp|co|bros|ft|oz|lbs?|min|hrs?|sq|tsp|tbsp"
    r"|al|dr|mr|mrs|st|univ|assn|assoc|natl|intl|govt|eds|incl|excl|esp|appt|qty|avg|misc"
    r"|figs?|apt)"
    r"|\b(?:Mar|Wed|Sat|Sun|Art)|\d ?in)\. $"  # these are also words
)
# Words that lean on the next one, as a number does on its unit: a pause after them sounds like a
# stumble.
_LEANING_WORDS = re.compile(
    r"(?:\b(?:a|an|the|of|to|in|on|at|by|for|from|with|and|or|but|as|that"
    r"|its|his|her|their|my|your|our)"
    r"|\d|[-+=<>/\u00d7\u2013])\s$",
    re.IGNORECASE,
)
_CAPITALISED = re.compile(r"\b[A-Z]\S*\s$")
_NUMERAL = re.compile(r"[IVXL]{1,7}")
_AFTER_A_NAME = ("St", "Dr", "Ave", "Rd", "Blvd", "Ln", "Ct", "Pl", "Hwy", "Pkwy", "Jr", "Sr")
_WORD = re.compile(r"[^\W\d_]*")
_CONTEXT = 16  # how many characters on each side of a pause these patterns need


def _splits_phrase(before: str, after: str) -> bool | None:
    """Whether a cut would split words that are read together, as in "call 911" and "Henry VIII".

    Returns None if that depends on text that has not come.
    """
    if not after:
        return None
    if after[0].isdigit() or after[0] in "$\u20ac\u00a3#-+=<>/\u00d7\u2013":
        return True
    if not (after[0].isupper() and _CAPITALISED.search(before)):
        return False
    word = _WORD.findall(after)[0]
    is_numeral = bool(_NUMERAL.fullmatch(word))
    if word != after:  # the word is complete
        return is_numeral or word in _AFTER_A_NAME
    may_belong = is_numeral or any(short.startswith(word) for short in _AFTER_A_NAME)
    return None if may_belong else False


class Clauses(ChunkPolicy):
    """Text in clauses, as strings.

    Apply it to a stream of characters: `text.flattened().chunked(Clauses())`.

    A sentence's end always cuts. A comma cuts once the clause has `shortest` characters, or at once
    in the request's first clause. Text with neither is cut between words after `longest`
    characters, or after `first_longest` in the first clause. Nothing cuts within a clause's first
    `uncut` characters. The cuts depend on the text alone, never on how it was split in transit.
    """

    def __init__(
        self,
        *,
        shortest: int = 30,
        longest: int = 300,
        first_longest: int | None = None,
        uncut: int = 0,
    ) -> None:
        self.uncut = uncut
        self.shortest = shortest
        self.longest = longest
        self.first_longest = first_longest or longest
        if min(self.longest, self.first_longest) < 1:
            raise GraphError("Clauses needs `longest` and `first_longest` of at least 1 character.")

    def cut(self, backlog: Backlog) -> Cut | None:
        shortest = self.shortest if backlog.index else 0
        longest = self.longest if backlog.index else self.first_longest
        hard_limit = max(longest, self.longest) * 2  # for text without spaces
        text = self.text_of(backlog.items[:hard_limit])
        length = self._first_pause(text, shortest, longest)
        if length:
            return Cut(length)
        return Cut(hard_limit) if len(text) == hard_limit else None

    def text_of(self, items: Sequence[Any]) -> str:
        """Returns a character for each item. Override this for items that carry more than that."""
        return "".join(items)

    def present(self, chunk: Chunk) -> Any:
        return self.text_of(chunk.items)

    def _first_pause(self, text: str, shortest: int, longest: int) -> int | None:
        """Returns the first clause's length, or None if that depends on text that has not come."""
        first_word = _LETTER_OR_DIGIT.search(text)
        if not first_word:
            return None

        earlier_gap = None
        for pause in _PAUSE.finditer(text, first_word.end()):
            end = pause.end()
            before = text[max(0, end - _CONTEXT) : end]
            following = text[end : end + 1]

            # Punctuation cuts, unless it is the full stop of an abbreviation.
            if end < self.uncut or (pause["stop"] and _NOT_A_STOP.search(before)):
                continue
            if pause["stop"] and _MAYBE_A_STOP.search(before):
                if not following:
                    return None
                if not following.isupper():
                    continue
            if pause["stop"] or (pause["comma"] and end >= shortest):
                return end

            # Otherwise this is only a gap between words, which cuts a clause that is too long.
            if end <= longest // 2 or _LEANING_WORDS.search(before):
                continue
            if following.isspace():
                continue
            splits_phrase = _splits_phrase(before, text[end : end + _CONTEXT])
            if splits_phrase is None:
                return None
            if splits_phrase:
                # Cutting before the phrase, and not after it, keeps the first sound as early.
                if end > longest and earlier_gap:
                    return earlier_gap
            elif end > longest:
                return end
            else:
                earlier_gap = end
        return None
