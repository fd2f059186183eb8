"""Cutting a stream of characters where a speaker would pause."""

import re

from ..errors import GraphError
from .base import Backlog, Chunk, ChunkPolicy, Cut

# A Latin mark counts only before white space, which keeps 3.14, 1,000 and 10:30 whole. CJK marks need none.
_PAUSE = re.compile(
    r"""(?P<stop> [.!?\u2026\u0964\u061f] ["'\u201d\u2019)\]*_`]* \s | [\u3002\uff01\uff1f\n] )
      | (?P<comma> [,;:\u2014\u060c] ["'\u201d\u2019)\]*_`]* \s | [\uff0c\uff1b\uff1a\u3001] )
      | \s""",
    re.VERBOSE,
)
# A full stop after a title, an initial, a dotted abbreviation or a list number ends no sentence.
_NOT_A_STOP = re.compile(
    r"(?:\b(?:Mr|Mrs|Ms|Dr|Prof|Sr|Jr|St|Mt|Inc|Ltd|Fig|vs|approx|Feb|Apr|Aug|Sept?|Oct|Nov|Dec|[A-HJ-Z])"
    r"|\b[A-Za-z]\.[A-Za-z]|^\s*\d{1,2})\.\s$"
)
# Words that lean on the next one, as a number does on its unit: a pause after them sounds like a stumble.
_LEANING_WORDS = re.compile(
    r"(?:\b(?:a|an|the|of|to|in|on|at|by|for|from|with|and|or|but|as|that|its|his|her|their|my|your|our)|\d)\s$",
    re.IGNORECASE,
)


class Clauses(ChunkPolicy):
    """Text in clauses, as strings. Apply it to a stream of characters: `text.flattened().chunked(Clauses())`.

    A sentence's end always cuts. A comma cuts once the clause has `shortest` characters, or at once in the
    request's first clause. Text with neither is cut between words after `longest` characters, or after
    `first_longest` in the first clause. Nothing cuts within a clause's first `uncut` characters.
    The cuts depend on the text alone, never on how it was split in transit.
    """

    def __init__(
        self, *, shortest: int = 30, longest: int = 300, first_longest: int | None = None, uncut: int = 0
    ) -> None:
        self.uncut = uncut
        self.shortest, self.longest, self.first_longest = shortest, longest, first_longest or longest
        if min(self.longest, self.first_longest) < 1:
            raise GraphError("Clauses needs `longest` and `first_longest` of at least 1 character.")

    def cut(self, backlog: Backlog) -> Cut | None:
        shortest, longest = (self.shortest, self.longest) if backlog.index else (0, self.first_longest)
        hard_limit = max(longest, self.longest) * 2  # for text without spaces
        text = "".join(backlog.items[:hard_limit])
        for pause in _PAUSE.finditer(text):
            clause = text[: pause.end()]
            if len(clause) < self.uncut or not any(map(str.isalnum, clause)) or _NOT_A_STOP.search(clause[-16:]):
                continue
            if (
                pause["stop"]
                or (pause["comma"] and len(clause) >= shortest)
                or (len(clause) > longest and not _LEANING_WORDS.search(clause[-16:]))
            ):
                return Cut(len(clause))
        return Cut(hard_limit) if len(text) == hard_limit else None

    def present(self, chunk: Chunk) -> str:
        return "".join(chunk.items)
