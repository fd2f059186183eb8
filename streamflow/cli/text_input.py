"""Text from the command line and from standard input, which must be UTF-8."""

import sys
from collections.abc import Iterator

from ..encoding import decode_utf8


def require_utf8(what: str, argument: str | None) -> None:
    """Python passes on the bytes of an argument that it cannot decode, as surrogates."""
    if argument is not None:
        decode_utf8(what, argument.encode(errors="surrogateescape"))


def standard_input() -> Iterator[str]:
    """Yields the lines of standard input as they come, as UTF-8 whatever the locale."""
    offset = 0
    # Not sys.stdin's own buffer: Python cannot exit while another thread is waiting in that.
    with open(sys.stdin.fileno(), "rb", closefd=False) as lines:
        for line in lines:
            yield decode_utf8("Standard input", line, offset)
            offset += len(line)
