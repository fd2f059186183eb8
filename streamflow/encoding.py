"""Decodes UTF-8 and base64 as clients send them."""

import base64
import io

from .errors import RequestError

# One call into C holds the GIL until it returns, even on a thread, so base64 is converted a slice
# at a time.
_BASE64_SLICE = 1 << 18


def not_utf8(what: str, error: UnicodeDecodeError, offset: int = 0) -> RequestError:
    """Makes the error. `offset` is where the undecodable piece begins in the whole input."""
    found = f"the byte 0x{error.object[error.start]:02x} at position {offset + error.start}"
    return RequestError(f"{what} is not UTF-8: it has {found}. Convert it to UTF-8.")


def refuse_wide_text(what: str, data: bytes | bytearray) -> None:
    """Refuses UTF-16 and UTF-32, which without a byte order mark pass for UTF-8 with NULs."""
    if b"\0" in data[:4]:
        raise RequestError(
            f"{what} is not UTF-8: it looks like UTF-16 or UTF-32. Convert it to UTF-8."
        )


def decode_utf8(what: str, data: bytes | bytearray, offset: int = 0) -> str:
    """Returns the text without any byte order mark. `what` names the input in errors."""
    refuse_wide_text(what, data)
    try:
        return data.decode().removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        raise not_utf8(what, error, offset) from None


def from_base64(text: str, start: int = 0, lenient: bool = False) -> bytes:
    """Decodes `text[start:]`, or raises ValueError.

    If `lenient`, it may have white space, lack its padding, or use the alphabet for URLs.
    """
    if not isinstance(text, str):
        raise ValueError(f"base64 is a string, not {type(text).__name__}")
    decoded = io.BytesIO()
    pending = b""
    for position in range(start, len(text), _BASE64_SLICE):
        digits = text[position : position + _BASE64_SLICE].encode("ascii")
        if lenient:
            digits = digits.translate(None, b" \t\n\r\v\f")
        pending += digits
        # The last group is kept back, since only it may be padded.
        unpadded_length = len(pending.rstrip(b"="))
        ready = max(unpadded_length - 1, 0) // 4 * 4
        if b"=" in pending[:ready] or len(pending) - ready > 8:
            raise ValueError("the padding is misplaced")
        decoded.write(_decode_groups(pending[:ready], lenient))
        pending = pending[ready:]
    if lenient:
        pending = pending.rstrip(b"=")
        pending += b"=" * (-len(pending) % 4)
    decoded.write(_decode_groups(pending, lenient))
    return decoded.getvalue()


def _decode_groups(digits: bytes, lenient: bool) -> bytes:
    return base64.b64decode(digits, altchars=b"-_" if lenient else None, validate=True)
