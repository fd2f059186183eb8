"""How a model writes a call of a tool, which is learnt by having its template write one."""

import json
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import jinja2

ToolCall = dict[str, str]
"""`name`, and `arguments` as JSON text."""

_NAME, _ARGUMENTS = "probe_tool", {"probe_key": 1}
_MARKER = r"<[^<>\s]+>"


class CallSyntax(NamedTuple):
    """A call is a JSON object with a `name`, and it may stand between markers."""

    before: str
    after: str
    arguments_key: str

    @property
    def opener(self) -> str:
        return self.before.strip() or '{"name"'

    def opening(self, name: str | None) -> str:
        """The start of a reply that has to be a call, of this tool if one is named."""
        return self.before + '{"name":' + (f' {json.dumps(name)}, "{self.arguments_key}":' if name else "")

    def parse(self, text: str, ended: bool) -> tuple[ToolCall, str] | None:
        """The call with which `text` starts, and the rest. None if it is unfinished or malformed."""
        body = text.removeprefix(self.before.strip()).lstrip()
        try:
            fields, length = json.JSONDecoder().raw_decode(body)
        except (ValueError, RecursionError):
            return None
        rest = body[length:].lstrip()
        if not (ended or rest.startswith(self.after)):
            return None
        if not (isinstance(fields, dict) and isinstance(name := fields.get("name"), str) and name.isascii()):
            return None
        arguments = fields.get(self.arguments_key, {})
        written = json.dumps(arguments, ensure_ascii=False).encode(errors="replace").decode()
        return {"name": name, "arguments": written}, rest.removeprefix(self.after)


def learn_syntax(render: Callable[..., str]) -> CallSyntax | None:
    """`render(messages, tools)` applies the template. None if it shows no tools, or writes calls in another way."""
    schema = {"type": "object", "properties": {"probe_key": {"type": "integer", "description": "A number."}}}
    tool = {"type": "function", "function": {"name": _NAME, "description": "A probe.", "parameters": schema}}
    call = {"id": "call12345", "type": "function", "function": {"name": _NAME, "arguments": _ARGUMENTS}}
    question: dict[str, Any] = {"role": "user", "content": "Hello"}
    try:
        if _NAME not in render([question], [tool]):
            return None
        plain = render([question, {"role": "assistant", "content": "Hello"}], None)
        called = render([question, {"role": "assistant", "content": "", "tool_calls": [call]}], [tool])
    except (jinja2.TemplateError, TypeError):
        return None
    written = re.search(
        rf"""(?P<before>{_MARKER}\s*)? \{{"name":\s*"{_NAME}",\s*"(?P<key>\w+)":\s*\{{"probe_key":\s*1\}}\}}
        \s*(?P<after>{_MARKER})?""",
        called,
        re.VERBOSE,
    )
    if written is None:
        return None
    # A marker that an ordinary reply has too only frames the turn.
    before, after = (
        (marker or "") * ((marker or "").strip() not in plain) for marker in written.group("before", "after")
    )
    return CallSyntax(before, after, written["key"])
