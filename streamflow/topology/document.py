"""Reading a YAML file however it was saved, and pointing at a place in it."""

import codecs
from pathlib import Path
from typing import Any

import yaml

from ..errors import TopologyError
from ..model.validation import Path as KeyPath
from ..model.validation import dotted

_MAX_BYTES = 256 << 10
_MAX_VALUES = 20_000
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
# What web pages and word processors leave in pasted text.
_PASTED = str.maketrans(
    {
        "\xa0": " ",
        "\u200b": None,
        "\ufeff": None,
        "\x1a": None,
        "\u201c": '"',
        "\u201d": '"',
        "\u2018": "'",
    }
    | {"\u2019": "'"}
)


class Document:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._lines: dict[KeyPath, int] = {}
        try:
            if path.stat().st_size > _MAX_BYTES:
                raise TopologyError(
                    f"{path} is over {_MAX_BYTES >> 10} KiB, so it is not a topology."
                )
            lines = _decode(path.read_bytes()).splitlines()
        except OSError as error:
            raise TopologyError(f"Cannot read {path}: {error.strerror}.") from None
        lines = [line.translate(_PASTED).rstrip() for line in lines]
        # YAML forbids tabs as indentation. Read one as the step that the file's other lines use.
        step = min(filter(None, (len(line) - len(line.lstrip(" ")) for line in lines)), default=2)
        text = "\n".join(line.expandtabs(min(step, 8)) for line in lines)
        try:
            self._index(yaml.compose(text, yaml.SafeLoader), ())
            self.data = _without_nulls(yaml.safe_load(text))
        except yaml.MarkedYAMLError as error:
            line = error.problem_mark.line + 1 if error.problem_mark else 1
            cause = ", ".join(part for part in (error.context, error.problem) if part)
            raise TopologyError(
                f"{path}:{line}: Not valid YAML: {cause}. Check the indentation and colons."
            ) from None
        except (yaml.YAMLError, ValueError, RecursionError, LookupError, AttributeError) as error:
            # PyYAML lets the last two out for a value that does not suit its tag.
            raise TopologyError(f"{path}: Not valid YAML: {str(error).splitlines()[0]}") from None
        if self.data is None:
            raise TopologyError(
                f"{path}: The file is empty. It needs at least `model` and `partitions`."
            )

    def error(self, key: KeyPath, sentence: str) -> TopologyError:
        line = next(
            (
                self._lines[key[:size]]
                for size in range(len(key), 0, -1)
                if key[:size] in self._lines
            ),
            1,
        )
        return TopologyError(f"{self.path}:{line}: {dotted(key) + ': ' if key else ''}{sentence}")

    def _index(self, node: yaml.Node | None, key: KeyPath) -> None:
        if len(self._lines) > _MAX_VALUES:  # a few lines of aliases can stand for billions
            raise self.error(
                (), f"With its aliases expanded, the file has over {_MAX_VALUES} values."
            )
        if isinstance(node, yaml.SequenceNode):
            for index, child in enumerate(node.value):
                self._lines[(*key, index)] = child.start_mark.line + 1
                self._index(child, (*key, index))
        elif isinstance(node, yaml.MappingNode):
            for name, child in node.value:
                if not isinstance(name, yaml.ScalarNode):
                    raise self.error(key, "A key must be a name, not a list or a mapping.")
                inner = (*key, name.value)
                earlier = self._lines.get(inner)
                self._lines[inner] = name.start_mark.line + 1
                if earlier:  # YAML would silently keep the last
                    raise self.error(
                        inner, f"This key is also on line {earlier}. Remove one of them."
                    )
                self._index(child, inner)


def _decode(data: bytes) -> str:
    encoding = next((name for mark, name in _MARKS if data.startswith(mark)), "utf-8")
    if encoding == "utf-8" and b"\0" in data[:2]:
        encoding = "utf-16-be" if data[0] == 0 else "utf-16-le"
    try:
        return data.decode(encoding)
    except UnicodeDecodeError:
        return data.decode("cp1252", errors="replace")


def _without_nulls(value: Any) -> Any:
    """A key with nothing after it, such as a section whose lines are all commented out, counts as
    absent.
    """
    if isinstance(value, dict):
        return {
            str(key): _without_nulls(inner) for key, inner in value.items() if inner is not None
        }
    return value
