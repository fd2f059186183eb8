"""Values on the WebSocket, as JSON.

Audio, bytes and arrays are objects with a `kind` and base64 `data`.
"""

import base64
import json
from typing import Any

import numpy as np

from ..encoding import from_base64
from ..errors import RequestError
from ..media.audio import Audio

MAX_MESSAGE_BYTES = 64 << 20
_MAX_NAME_LENGTH = 32


def dumps(message: dict[str, Any]) -> str:
    return json.dumps(message, default=_encode)


def decode_value(value: Any) -> Any:
    if isinstance(value, list):
        return [decode_value(part) for part in value]
    if not isinstance(value, dict):
        return value
    try:
        match value:
            case {"kind": "audio", "data": data}:
                return Audio.from_pcm16(from_base64(data), _scalar_field(value, "rate"))
            case {"kind": "bytes", "data": data}:
                return from_base64(data)
            case {"kind": "array", "data": data}:
                dtype = np.dtype(_scalar_field(value, "dtype"))
                if dtype.kind not in "biuf":
                    raise ValueError(f"{dtype} is not a numeric type")
                return np.frombuffer(from_base64(data), dtype).reshape(value["shape"]).copy()
    except KeyError as error:
        raise RequestError(f"A value of kind {value['kind']!r} needs the field {error}.") from None
    except (ValueError, TypeError) as error:
        raise RequestError(f"A value of kind {value['kind']!r} is malformed: {error}") from None
    return {key: decode_value(part) for key, part in value.items()}


def _scalar_field(fields: dict[str, Any], key: str) -> Any:
    """Returns a number or a short name. Anything else could be slow to parse or to quote."""
    value = fields[key]
    if isinstance(value, dict | list) or (isinstance(value, str) and len(value) > _MAX_NAME_LENGTH):
        raise ValueError(f"its {key} is neither a number nor a name")
    return value


def _encode(value: Any) -> Any:
    return base64.b64encode(value).decode() if isinstance(value, memoryview) else to_tagged(value)


def to_tagged(value: Any) -> Any:
    """Converts a value that JSON lacks. The caller writes its `data`, a `memoryview`, as base64."""

    def tagged(kind: str, data: bytes, **fields: Any) -> dict[str, Any]:
        return {"kind": kind, **fields, "data": memoryview(data)}

    if isinstance(value, Audio):
        return tagged("audio", value.to_pcm16(), rate=value.rate)
    if isinstance(value, bytes):
        return tagged("bytes", value)
    if isinstance(value, np.ndarray):
        return tagged("array", value.tobytes(), dtype=value.dtype.str, shape=value.shape)
    if isinstance(value, np.generic):
        return value.item()
    raise RequestError(
        f"A {type(value).__name__} cannot be sent; use JSON data, bytes, Audio or a NumPy array."
    )
