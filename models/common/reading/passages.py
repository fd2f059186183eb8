"""From a request's text to the plain passages that a voice speaks."""

import re
import unicodedata
from collections.abc import Collection, Generator, Sequence
from typing import Any

from streamflow.chunk_policies import Backlog, Chunk, ChunkPolicy, Clauses, Cut
from streamflow.engines import offload
from streamflow.graph import Items
from streamflow.model import Call

from .markup import Character, MarkupFilter
from .scripts import ScriptCheck

_PIECE_CHARACTERS = 256
_TOKEN_CHARACTERS = 16  # so few take less time to read than to hand to a thread

_ADDRESS = re.compile(r"\bhttps?://(?:www\.)?(?P<host>[\w.-]*\w)(?P<path>(?:[^\s>]*[\w/])?)")
_SHORT_PATH = re.compile(r"[\w/.-]{0,40}")


class Pieces(ChunkPolicy):
    """Characters as they come, a bounded number at a time. Empty chunks follow the text's end."""

    endless = True

    def cut(self, backlog: Backlog) -> Cut:
        return Cut(min(len(backlog.items), _PIECE_CHARACTERS))


class Passages(Clauses):
    """Clauses of the output of `strip_markup`, each with how many characters of the source lie
    before its end.
    """

    def text_of(self, items: Sequence[Character]) -> str:
        return "".join([character for character, _ in items])

    def present(self, chunk: Chunk) -> tuple[str, int]:
        text = unicodedata.normalize("NFC", self.text_of(chunk.items))
        text = _ADDRESS.sub(_short_address, text)
        # Between a table's cells.
        text = re.sub(r" ,(?: \n)?", lambda comma: "\n" if "\n" in comma[0] else ",", text)
        return text.replace(" \n", "\n"), chunk.items[-1][1]


def _short_address(address: re.Match[str]) -> str:
    """A long path or a query is of no use to a listener."""
    if _SHORT_PATH.fullmatch(address["path"]):
        return address["host"] + address["path"].rstrip("/")
    return address["host"]


class _Reader:
    def __init__(self, scripts: Collection[str] | None) -> None:
        self.markup = MarkupFilter()
        self._check = None if scripts is None else ScriptCheck(scripts)

    def read(self, text: str) -> list[Character]:
        characters = self.markup.add(text) if text else self.markup.flush(_PIECE_CHARACTERS)
        if self._check:
            for character, _ in characters:
                self._check.add(character)
            if self.markup.finished:
                self._check.judge()
        return characters


def strip_markup(
    call: Call, piece: Chunk, scripts: Collection[str] | None = None
) -> Generator[Any, list[Character], Items]:
    """The body of an op that reads `text.flattened().chunked(Pieces())`, and whose output is cut by
    `Passages`.

    `scripts` are those that the voice reads beside Latin, or None if it may try any.
    """
    if "reader" not in call.state:
        call.state["reader"] = _Reader(scripts)
    reader = call.state["reader"]
    text = "".join(piece.items)
    if (
        len(text) > _TOKEN_CHARACTERS
        or reader.markup.has_backlog
        or (not text and reader.markup.is_hiding)
    ):
        characters = yield offload(reader.read, text)
    else:
        characters = reader.read(text)
    if reader.markup.finished:
        call.finish()
    return Items([characters] if characters else [])
