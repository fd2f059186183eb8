"""Cuts a client's large WebSocket frames into fragments, as RFC 6455 lets an intermediary do.

The websockets library unmasks and copies a whole frame in one C call, which holds the GIL. For the
largest frames that takes long enough to leave a gap in the audio of other clients.
"""

# A multiple of the mask's length, so every fragment can have the same mask.
_FRAGMENT_BYTES = 1 << 18
_FINAL = 0x80
_MASKED = 0x80
_LENGTH_BYTES = {126: 2, 127: 8}
_MASK_BYTES = 4


class Fragmenter:
    """Rewrites the frame headers in one client's bytes. Payloads pass through unchanged."""

    def __init__(self, max_bytes: int) -> None:
        """A frame over `max_bytes` is left whole, so that it is refused by its header."""
        self._max_bytes = max_bytes
        self._header = bytearray()
        self._left_in_frame = 0
        self._left_in_fragment = 0
        self._final = 0
        self._mask = b""

    def feed(self, data: bytes) -> bytes:
        """Takes the client's next bytes, however they are split, and returns them rewritten."""
        output = bytearray()
        position = 0
        while position < len(data):
            if not self._left_in_frame:
                missing = _header_size(self._header) - len(self._header)
                taken = data[position : position + missing]
                self._header += taken
                if len(self._header) == _header_size(self._header):
                    output += self._begin_frame()
            else:
                if not self._left_in_fragment:
                    output += self._begin_fragment(opcode=0)
                taken = data[position : position + self._left_in_fragment]
                self._left_in_fragment -= len(taken)
                self._left_in_frame -= len(taken)
                output += taken
            position += len(taken)
        return bytes(output)

    def _begin_frame(self) -> bytes:
        header = bytes(self._header)
        self._header.clear()
        length = header[1] & ~_MASKED
        if length in _LENGTH_BYTES:
            length = int.from_bytes(header[2 : 2 + _LENGTH_BYTES[length]])
        self._left_in_frame = length
        self._left_in_fragment = length
        if not (header[1] & _MASKED and _FRAGMENT_BYTES < length <= self._max_bytes):
            return header
        self._final = header[0] & _FINAL
        self._mask = header[-_MASK_BYTES:]
        return self._begin_fragment(opcode=header[0] & ~_FINAL)

    def _begin_fragment(self, opcode: int) -> bytes:
        self._left_in_fragment = min(self._left_in_frame, _FRAGMENT_BYTES)
        final = self._final if self._left_in_fragment == self._left_in_frame else 0
        start = bytes([final | opcode, _MASKED | 127])  # 127: the length follows, in 8 bytes
        return start + self._left_in_fragment.to_bytes(8) + self._mask


def _header_size(start: bytearray) -> int:
    """Returns the size of a frame's header, as far as its first bytes tell."""
    if len(start) < 2:
        return 2
    mask_bytes = _MASK_BYTES if start[1] & _MASKED else 0
    return 2 + _LENGTH_BYTES.get(start[1] & ~_MASKED, 0) + mask_bytes
