"""OpenAI's tools, in the shape of either the chat route or Realtime, as a task's parameters."""

from typing import Any

from ...errors import RequestError
from ..served import Served


def tool_params(served: Served, tools: list[dict[str, Any]], choice: Any) -> dict[str, Any]:
    if choice == "none" or (not tools and choice == "auto"):
        return {}
    served.supervisor.require_started()
    if not served.facts.get("calls_tools"):
        raise RequestError("This model cannot call tools: its chat template has none.", "tools")
    functions = [_function(tool, "tools") for tool in tools]
    if any(function.get("strict") for function in functions):
        raise RequestError(
            "`strict` tools are not supported: arguments are not held to the schema.", "tools"
        )
    kept = ("name", "description", "parameters")
    return {
        "tools": [
            {key: each[key] for key in kept if each.get(key) is not None} for each in functions
        ],
        "tool_choice": {"name": _function(choice, "tool_choice").get("name")}
        if isinstance(choice, dict)
        else choice,
    }


def _function(given: dict[str, Any], param: str) -> dict[str, Any]:
    if given.get("type", "function") != "function" or not isinstance(
        function := given.get("function", given), dict
    ):
        raise RequestError(
            f"{param}: Only the type 'function' is supported, not {given.get('type')!r:.80}.", param
        )
    return function
