"""A reply's tokens become text and calls of tools, up to a stop string."""

from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

from tokenizers.decoders import DecodeStream

from .tool_calls import CallSyntax, ToolCall
from .words import Word

_BETWEEN_CALLS = " \t\r\n;"  # Llama 3 joins calls with semicolons


class Spelt(NamedTuple):
    text: str
    words: list[Word]
    """Those that are now known to be text, for whoever speaks tokens."""
    calls: list[ToolCall]


class Spelling:
    """It holds back whatever could be the start of a stop string or a call."""

    def __init__(
        self, tokenizer: Any, stops: Sequence[str], syntax: CallSyntax | None, opening: str
    ) -> None:
        """`opening` is the start of the reply, if the prompt ended with that."""
        self._tokenizer = tokenizer
        self._syntax = syntax
        self._triggers = [*stops, *([syntax.opener] if syntax else [])]
        markers = (syntax.opener, syntax.after) if syntax else ()
        # Decoding may skip these.
        self._markers = {tokenizer.token_to_id(marker): marker for marker in markers}
        self._decoder = DecodeStream(skip_special_tokens=True)
        self._undecoded: list[int] = []
        self._held = opening
        self._length = len(opening)
        # Each with the length of the text up to its end.
        self._words: deque[tuple[Word, int]] = deque()
        self._stopped = False
        self._after_call = False

    def add(self, word: Word) -> Spelt:
        token = word[0]
        self._undecoded.append(token)
        if piece := self._markers.get(token) or self._decoder.step(self._tokenizer, token) or "":
            self._undecoded.clear()
        # Part of a character waits for the rest, if that could begin a stop string.
        self._words.append((word, self._length + (len(piece) or bool(self._triggers))))
        return self._release(piece, ended=False)

    def finish(self) -> Spelt:
        return self._release(self._tokenizer.decode(self._undecoded), ended=True)

    def _release(self, piece: str, ended: bool) -> Spelt:
        self._held, self._length = self._held + piece, self._length + len(piece)
        text = ""
        words = []
        calls = []
        while not self._stopped:
            if self._after_call:
                self._take(len(self._held) - len(self._held.lstrip(_BETWEEN_CALLS)))
                self._after_call = not self._held
            found = [
                (start, trigger)
                for trigger in self._triggers
                if (start := self._held.find(trigger)) >= 0
            ]
            start, trigger = min(
                found, default=(len(self._held) if ended else self._first_doubt(), None)
            )
            text += self._held[:start]
            words += self._take(start)
            if trigger is None:
                words += [self._words.popleft()[0] for _ in range(len(self._words) * ended)]
                break
            if not self._syntax or trigger != self._syntax.opener:
                self._stopped = True
            elif parsed := self._syntax.parse(self._held, ended):
                calls.append(parsed[0])
                self._take(len(self._held) - len(parsed[1]))
                self._after_call = True
            else:
                # No call after all, and the client should see what the model wrote.
                text += self._held * ended
                break
        return Spelt(text, words, calls)

    def _first_doubt(self) -> int:
        held = self._held
        starts = (
            i
            for i in range(len(held))
            if any(trigger.startswith(held[i:]) for trigger in self._triggers)
        )
        return next(starts, len(held))

    def _take(self, characters: int) -> list[Word]:
        self._held = self._held[characters:]
        words = []
        while self._words and self._words[0][1] <= self._length - len(self._held):
            words.append(self._words.popleft()[0])
        return words
