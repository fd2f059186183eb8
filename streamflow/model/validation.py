"""Pydantic's findings, in words."""

import re
from collections.abc import Mapping
from typing import Any, get_args

from pydantic import BaseModel, ValidationError

from ..errors import RequestError, suggest

Path = tuple[str | int, ...]
_SURROGATE = re.compile("[\ud800-\udfff]")


def first_problem(schema: type[BaseModel], error: ValidationError) -> tuple[Path, str]:
    """Where the most telling problem is, and a sentence on it. A misspelt key leads: it causes missing ones."""
    problem = min(error.errors(), key=lambda found: found["type"] != "extra_forbidden")
    path, given = problem["loc"], problem["input"]
    match problem["type"]:
        case "extra_forbidden":
            return path, f"Unknown key. {suggest(path[-1], _keys_at(schema, path[:-1]))}"
        case "missing":
            return path, "This key is required."
        case "value_error":
            return path, str(problem["ctx"]["error"])
        case "model_type" | "dict_type":
            return path, f"Expected keys and values, not {given!r:.80}."
    return path, f"{problem['msg']}, not {given!r:.80}."


def dotted(path: Path) -> str:
    return ".".join(map(str, path))


def validate_request(schema: type[BaseModel], values: Mapping[str, Any]) -> Any:
    """Nulls count as absent, as clients mean them."""
    require_portable(values)
    try:
        return schema.model_validate({key: value for key, value in values.items() if value is not None})
    except ValidationError as error:
        path, sentence = first_problem(schema, error)
        raise RequestError(
            f"{dotted(path)}: {sentence}" if path else sentence, str(path[0]) if path else None
        ) from None


def require_portable(value: Any) -> None:
    """JSON can carry half of a surrogate pair, or an integer of any size. Tokenizers and msgpack take neither."""
    if isinstance(value, Mapping):
        value = [*value, *value.values()]
    if isinstance(value, list):
        for part in value:
            require_portable(part)
    elif isinstance(value, str) and _SURROGATE.search(value):
        raise RequestError("The text is not valid Unicode: it has half of a surrogate pair.")
    elif isinstance(value, int) and not -(2**63) <= value < 2**64:
        raise RequestError(f"The integer {str(value)[:80]} does not fit in 64 bits.")


def _keys_at(schema: Any, path: Path) -> list[str]:
    for key in path:
        if isinstance(schema, type) and issubclass(schema, BaseModel):
            schema = schema.model_fields[str(key)].annotation
        else:
            schema = next(iter(get_args(schema)[-1:]), None)  # the values of a dict or list
    return list(getattr(schema, "model_fields", ()))
