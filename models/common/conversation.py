"""From a request's inputs to its messages, and from a prompt to the reply's tokens."""

from collections.abc import Callable, Generator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from streamflow import RequestError
from streamflow.chunk_policies import Fixed, Gather
from streamflow.graph import Loop, Node, Stream, Turn, Visit, Walk
from streamflow.model import Kind, Request, TextKind

from .params import check_voice

Message = dict[str, Any]
Choices = Generator[Visit, dict[str, Any], None]


@Walk
def gather(pieces: Stream) -> dict[str, Stream]:
    """Shows a task one of its inputs, so that it can choose Walks by the content. No node runs."""
    return {"pieces": pieces}


def items_of(
    request: Request, name: str, default: list[Any] | None = None
) -> Generator[Visit, dict[str, Any], list[Any]]:
    """Those of an input, once it has ended.

    Without a `default`, it must have been given, and not be empty.
    """
    if default is not None and name not in request.inputs:
        return default
    if not (items := (yield gather(pieces=request.input(name)))["pieces"]):
        raise RequestError(f"The input {name!r} is empty.", name)
    return list(items)


def read_messages(
    request: Request, audio_part: Callable[[Tensor], Any]
) -> Generator[Visit, dict[str, Any], list[Message]]:
    """The input `messages`, then `text` or `audio` as one more from the user."""
    if not request.inputs or {"text", "audio"} <= set(request.inputs):
        raise RequestError(
            "Give the input 'messages', 'text' or 'audio'. Only 'messages' can go with another."
        )
    given = {}
    for name, handle in request.inputs.items():
        given[name] = (yield gather(pieces=handle))["pieces"]
    messages: list[Message] = given.get("messages", [])
    if "text" in given:
        messages.append({"role": "user", "content": given["text"]})
    if "audio" in given:
        messages.append({"role": "user", "content": [audio_part(torch.cat(given["audio"]))]})
    if request.params.system and not any(message["role"] == "system" for message in messages):
        messages.insert(0, {"role": "system", "content": [request.params.system]})
    return messages


def read_aloud(request: Request, walk: Walk) -> Choices:
    """`walk` speaks its input `text`, and has an item in its output `utterances` for each passage
    that it spoke.
    """
    check_voice(request)
    if not (yield walk(text=request.input("text")))["utterances"]:
        raise RequestError("The text has nothing that can be pronounced.", "text")


class Reply(NamedTuple):
    tokens: Stream
    """Those that are text, and neither in a call of a tool nor in a stop string."""
    contexts: Stream
    """The writer's context after each step."""
    outputs: dict[str, Stream]
    """Those of `WRITTEN`."""


WRITTEN = {"text": TextKind(), "logprobs": Kind(), "tool_calls": Kind(), "usage": Kind()}


def write_reply(writer: Node, prompt: Stream, limit: Stream, before: Stream | None = None) -> Reply:
    """`writer` is a `Writer`, and `prompt` holds the rows for its first step, which follow the
    context `before`.
    """

    def token(rows: Stream, context: Stream) -> Turn:
        rows, context, word, stop = writer.think(rows, context)
        return Turn(carry=(rows, context), emit=(word, context), stop=stop)

    last, context, words, contexts = Loop(token, limit=limit)(*writer.prefill(prompt, before))
    text, logprobs, calls, tokens = writer.spell(words.chunked(Fixed(1, endless=True)))
    usage = writer.count(words.chunked(Gather()), last, context)
    return Reply(
        tokens, contexts, {"text": text, "logprobs": logprobs, "tool_calls": calls, "usage": usage}
    )
