"""Values on the WebSocket: JSON, with audio, bytes and arrays as objects that have a `kind` and base64 `data`."""

import base64
import json
from typing import Any

import numpy as np

from ..audio import Audio
from ..errors import RequestError

MAX_MESSAGE_BYTES = 64 << 20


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
                return Audio.from_pcm16(base64.b64decode(data, validate=True), value["rate"])
            case {"kind": "bytes", "data": data}:
                return base64.b64decode(data, validate=True)
            case {"kind": "array", "data": data}:
                if (dtype := np.dtype(value["dtype"])).kind not in "biuf":
                    raise ValueError(f"{dtype} is not a numeric type")
                return np.frombuffer(base64.b64decode(data, validate=True), dtype).reshape(value["shape"]).copy()
    except KeyError as error:
        raise RequestError(f"A value of kind {value['kind']!r} needs the field {error}.") from None
    except (ValueError, TypeError) as error:
        raise RequestError(f"A value of kind {value['kind']!r} is malformed: {error}") from None
    return {key: decode_value(part) for key, part in value.items()}


def _encode(value: Any) -> Any:
    def tagged(kind: str, data: bytes, **fields: Any) -> dict[str, Any]:
        return {"kind": kind, **fields, "data": base64.b64encode(data).decode()}

    if isinstance(value, Audio):
        return tagged("audio", value.to_pcm16(), rate=value.rate)
    if isinstance(value, bytes):
        return tagged("bytes", value)
    if isinstance(value, np.ndarray):
        return tagged("array", value.tobytes(), dtype=value.dtype.str, shape=value.shape)
    if isinstance(value, np.generic):
        return value.item()
    raise RequestError(f"A {type(value).__name__} cannot be sent; use JSON data, bytes, Audio or a NumPy array.")
