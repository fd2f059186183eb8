"""OpenAI's tools, in the shape of either the chat route or Realtime, as a task's parameters."""

from typing import Any

from ...errors import RequestError
from ..served import ServedModel


def tool_params(served: ServedModel, tools: list[dict[str, Any]], choice: Any) -> dict[str, Any]:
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
    declarations = [
        {key: function[key] for key in kept if function.get(key) is not None}
        for function in functions
    ]
    if isinstance(choice, dict):
        choice = {"name": _function(choice, "tool_choice").get("name")}
    return {"tools": declarations, "tool_choice": choice}


def _function(tool: dict[str, Any], param: str) -> dict[str, Any]:
    """The chat route nests a tool's fields under `function`, and Realtime does not."""
    function = tool.get("function", tool)
    if tool.get("type", "function") != "function" or not isinstance(function, dict):
        raise RequestError(
            f"{param}: Only the type 'function' is supported, not {tool.get('type')!r:.80}.", param
        )
    return function
