"""Reads and writes JSON of any size on the event loop, a few milliseconds at a time.

A library would parse a large body in one C call. That holds the GIL until it is done, even on a
thread, and leaves a gap in the audio of other clients. So `json.loads` is given one window of whole
members at a time. A member that is larger than a window is opened, and read in the same way.
"""

import asyncio
import base64
import codecs
import json
import re
import secrets
import weakref
from collections.abc import AsyncIterator, Callable
from typing import Any, NamedTuple

import numpy as np

from ..encoding import not_utf8, refuse_wide_text
from ..errors import RequestError
from ..model.validation import Oversized

MAX_DEPTH = 64
MAX_VALUES = 200_000
_MAX_TEXT_LENGTH = 2_000_000  # only base64 has a use for more, and that is ASCII
_WINDOW = 1 << 16
_STRING_WINDOW = 1 << 18
_BASE64_SLICE = 3 << 17
_PAUSE_SECONDS = 0.001

_SPACE = re.compile(rb"[ \t\n\r]*")
_SCALAR = re.compile(rb"[^,\]} \t\n\r]*")
_STRING_PART = re.compile(rb'(?:[^"\\]++|\\u[0-9a-fA-F]{4}|\\[^u])*+')
_CLOSERS = {b"[": b"]", b"{": b"}"}
_DEPTH_CHANGE = np.zeros(256, np.int8)
_DEPTH_CHANGE[list(b"[{")] = 1
_DEPTH_CHANGE[list(b"]}")] = -1

_slice_locks: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, asyncio.Lock] = (
    weakref.WeakKeyDictionary()
)


async def give_way() -> None:
    """Lets other tasks run. Call it between slices of long work.

    Callers take turns, so the loop is free between any two slices, however many callers there are.
    """
    async with _slice_locks.setdefault(asyncio.get_running_loop(), asyncio.Lock()):
        await asyncio.sleep(_PAUSE_SECONDS)


async def parse_object(data: bytes | bytearray, what: str = "The message") -> dict[str, Any]:
    """Parses a JSON object. `what` names it in errors.

    A value that is over a limit on size is checked but not kept: an `Oversized` takes its place.
    """
    value = await _Parser(data, what).parse()
    if isinstance(value, Oversized):
        raise value.refusal()
    if not isinstance(value, dict):
        raise RequestError(f"Expected a JSON object, not {type(value).__name__}.")
    return value


async def dump_in_pieces(
    value: Any, default: Callable[[Any], Any] | None = None
) -> AsyncIterator[bytes]:
    """Yields JSON in which each `memoryview` is base64. Other unknown types go to `default`."""
    marker = secrets.token_hex(16)
    blobs: list[memoryview] = []

    def set_aside(item: Any) -> Any:
        if not isinstance(item, memoryview):
            encode = default or json.JSONEncoder().default
            return encode(item)
        blobs.append(item)
        return marker

    skeleton = json.dumps(value, default=set_aside).encode()
    pending, *following = skeleton.split(marker.encode())
    for blob, text in zip(blobs, following, strict=True):
        for start in range(0, len(blob), _BASE64_SLICE):
            if len(pending) >= _BASE64_SLICE:
                yield pending
                pending = b""
                await give_way()
            pending += base64.b64encode(blob[start : start + _BASE64_SLICE])
        pending += text
    yield pending


async def dump(value: Any, default: Callable[[Any], Any] | None = None) -> str:
    text = ""
    async for piece in dump_in_pieces(value, default):
        text += piece.decode()
    return text


class _Run(NamedTuple):
    """The whole members at the start of a window."""

    length: int
    values: int
    depth: int


def _find_run(window: bytes | bytearray) -> _Run | None:
    """Measures the whole members in a window, which begins at a member of an array or object.

    Returns None if the first member does not end within the window.
    """
    unescaped = window.replace(b"\\\\", b"__").replace(b'\\"', b"__")
    codes = np.frombuffer(unescaped, np.uint8)
    in_string = np.logical_xor.accumulate(codes == ord('"'))
    codes = np.where(in_string, 0, codes)
    changes = _DEPTH_CHANGE[codes]
    depths = changes.cumsum(dtype=np.int32)
    commas = codes == ord(",")

    closers = np.flatnonzero(depths < 0)
    if len(closers):
        length = int(closers[0])
    else:
        separators = np.flatnonzero(commas & (depths == 0))
        if not len(separators):
            return None
        length = int(separators[-1])
    values = 1 + np.count_nonzero(commas[:length]) + np.count_nonzero(changes[:length] > 0)
    return _Run(length, int(values), int(depths[:length].max(initial=0)))


class _Parser:
    """Parses one document, and lets other tasks run after each window of bytes."""

    def __init__(self, data: bytes | bytearray, what: str) -> None:
        self._data = data
        self._what = what
        self._position = len(codecs.BOM_UTF8) if data.startswith(codecs.BOM_UTF8) else 0
        self._values_kept = 0
        self._bytes_scanned = 0  # since other tasks last ran

    async def parse(self) -> Any:
        refuse_wide_text(self._what, self._data)
        value = await self._value(depth=0)
        if await self._peek():
            raise self._invalid("Extra data")
        return value

    async def _value(self, depth: int) -> Any:
        first = await self._peek()
        self._values_kept += 1
        if first in _CLOSERS:
            return await self._container(first, depth + 1)
        if first == b'"':
            return await self._string()
        return self._load(self._match(_SCALAR, _WINDOW))

    async def _container(self, opener: bytes, depth: int) -> Any:
        self._check_depth(depth)
        closer = _CLOSERS[opener]
        kept_before = self._values_kept
        container: Any = [] if opener == b"[" else {}
        self._position += 1
        separator = await self._take(closer) if await self._peek() == closer else b","
        while separator == b",":
            members = await self._members(opener, depth)
            if self._values_kept > MAX_VALUES or isinstance(container, Oversized):
                container = Oversized(
                    f"more than the limit of {MAX_VALUES:,} values in one message"
                )
                self._values_kept = kept_before
            elif opener == b"[":
                container.extend(members)
            else:
                container.update(members)
            separator = await self._take(b",", closer)
        return container

    async def _members(self, opener: bytes, depth: int) -> Any:
        """Parses the next one or more members, and returns them as a list or a dict."""
        await self._peek()
        window = self._data[self._position : self._position + _WINDOW]
        await self._count_scanned(len(window))
        if run := _find_run(window):
            if not run.length:
                raise self._invalid("Expecting value")
            self._check_depth(depth + run.depth)
            self._values_kept += run.values
            return self._load(window[: run.length], opener, _CLOSERS[opener])
        if opener == b"[":
            return [await self._value(depth)]
        if await self._peek() != b'"':
            raise self._invalid("Expecting property name enclosed in double quotes")
        key = await self._string()
        if isinstance(key, Oversized) or len(key) > _WINDOW:
            raise RequestError(
                f"{self._what} has a key that is over the limit of {_WINDOW:,} characters."
            )
        await self._take(b":")
        return {key: await self._value(depth)}

    async def _string(self) -> str | Oversized:
        self._position += 1
        text = ""
        too_long = False
        while (part := self._match(_STRING_PART, _STRING_WINDOW)) != b"":
            may_be_cut = len(part) > _STRING_WINDOW // 2
            if may_be_cut:
                part = part[: self._decode(part, final=False)[1]]  # whole characters only
            piece = self._load(part, b'"', b'"')
            # A surrogate pair may have been cut in two, so its first half is read again.
            if may_be_cut and "\ud800" <= piece[-1] <= "\udbff":
                piece = piece[:-1]
                self._position -= len(rb"\ud800")
            if len(text) + len(piece) > _MAX_TEXT_LENGTH and not (
                text.isascii() and piece.isascii()
            ):
                too_long = True
            if not too_long:
                # CPython grows it in place, whereas a join would copy all of it in one step.
                text += piece
            await self._count_scanned(len(part) // (_STRING_WINDOW // _WINDOW))
        if self._data[self._position : self._position + 1] != b'"':
            raise self._invalid("Unterminated string or invalid escape")
        self._position += 1
        if too_long:
            return Oversized(f"a text that is over the limit of {_MAX_TEXT_LENGTH:,} characters")
        return text

    async def _peek(self) -> bytes:
        """Skips white space, and returns the next byte, if there is one."""
        while space := self._match(_SPACE, _WINDOW):
            self._position += len(space)
            await self._count_scanned(len(space))
        return bytes(self._data[self._position : self._position + 1])

    async def _take(self, *expected: bytes) -> bytes:
        found = await self._peek()
        if found not in expected:
            choices = " or ".join(repr(each.decode()) for each in expected)
            raise self._invalid(f"Expecting {choices}")
        self._position += 1
        return found

    async def _count_scanned(self, size: int) -> None:
        self._bytes_scanned += size
        if self._bytes_scanned >= _WINDOW:
            self._bytes_scanned = 0
            await give_way()

    def _match(self, pattern: re.Pattern[bytes], limit: int) -> bytes:
        match = pattern.match(self._data, self._position, self._position + limit)
        assert match  # every pattern matches an empty string
        return match[0]

    def _load(self, data: bytes | bytearray, opener: bytes = b"", closer: bytes = b"") -> Any:
        """Parses and consumes `data`, the next bytes, as if between these brackets or quotes."""
        text, _ = self._decode(data, final=True)
        try:
            value = json.loads(opener.decode() + text + closer.decode())
        except json.JSONDecodeError as error:
            valid_length = max(error.pos - len(opener), 0)
            self._position += len(text[:valid_length].encode())
            raise self._invalid(error.msg.removesuffix(" at").removesuffix(" starting")) from None
        except (ValueError, RecursionError):
            raise self._invalid("A number that is too long, or nesting that is too deep,") from None
        self._position += len(data)
        return value

    def _decode(self, data: bytes | bytearray, final: bool) -> tuple[str, int]:
        try:
            return codecs.utf_8_decode(data, "strict", final)
        except UnicodeDecodeError as error:
            raise not_utf8(self._what, error, self._position) from None

    def _check_depth(self, depth: int) -> None:
        if depth > MAX_DEPTH:
            raise RequestError(f"{self._what} is nested more than {MAX_DEPTH} deep.")

    def _invalid(self, problem: str) -> RequestError:
        return RequestError(f"Not valid JSON: {problem} at byte {self._position}.")
