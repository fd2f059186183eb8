"""What every node that writes a reply, token by token, has in common."""

import functools
import json
from collections.abc import Collection, Generator, Mapping
from typing import Any

from pydantic import Field

from streamflow import RequestError
from streamflow.chunk_policies import Chunk
from streamflow.engines import (
    AutoregressiveEngine,
    Extended,
    Job,
    KVContext,
    Later,
    Sampling,
    offload,
    remember,
)
from streamflow.graph import Items, op
from streamflow.model import CONTEXT_FULL, Call, Component, EngineSettings

from .chat_template import ChatTemplate
from .conversation import Message
from .detokenizer import Detokenizer
from .sampled_tokens import SampledToken, sampled_token

Rows = Mapping[str, Any]
"""A step's row inputs, `ids` among them. `keys`, if present, identify the rows in place of the ids.

`seen`, if present, has the ids so far, for the repetition penalty, and `recent` has the reply's
last few, for stop strings.
"""

_MAX_CHARACTERS_PER_TOKEN = 32
_SAMPLING_SETTINGS = ("temperature", "top_k", "top_p", "repetition_penalty")


class WriterSettings(EngineSettings):
    max_tokens: int = Field(1024, ge=1)
    temperature: float = Field(0.0, ge=0, le=2)
    top_k: int = Field(50, ge=0, lt=2**31)
    top_p: float = Field(1.0, gt=0, le=1)
    repetition_penalty: float = Field(1.0, ge=0.1, le=10)


class Writer(Component):
    """The base of a node that generates text: prefill, decode, detokenization and usage.

    A subclass sets the attributes below, and has an op that makes the prompt.
    """

    engine: AutoregressiveEngine
    template: ChatTemplate
    context_size: int
    stop_ids: Collection[int]

    def facts(self) -> dict[str, Any]:
        return {
            "context_size": self.context_size,
            "calls_tools": self.template.call_syntax is not None,
        }

    def encode(self, call: Call, messages: list[Message]) -> Later[list[Any]]:
        """Tokenizes in another thread. Yield the result to wait for it.

        The result is the prompt's ids, with each part that is not text left in its place.
        """
        return offload(self._encode, call, messages)

    def _encode(self, call: Call, messages: list[Message]) -> list[Any]:
        tools = [{"type": "function", "function": tool.model_dump()} for tool in call.params.tools]
        calls = [made for message in messages for made in message.get("tool_calls", ())]
        if (tools or calls) and not self.template.call_syntax:
            raise RequestError(
                "This model's chat template has no tools.", "tools" if tools else "messages"
            )

        texts: list[str] = []
        for message in messages:
            texts += [part for part in message["content"] if isinstance(part, str)]
        for each in (*tools, *calls):
            texts.append(json.dumps(each["function"], ensure_ascii=False, default=str))
        self.require_room(texts)
        return self.template.encode(messages, tools, self._opening(call))

    def require_room(self, texts: list[str]) -> None:
        """Refuses texts that are far too long, so that the context's size bounds the work."""
        characters = sum(map(len, texts))
        if characters > self.context_size * _MAX_CHARACTERS_PER_TOKEN:
            raise self._too_long(f"{characters} characters")
        if self.template.encoder.is_far_over("".join(texts), self.context_size):
            raise self._too_long(f"over {2 * self.context_size} tokens")

    def token_limit(self, call: Call, prompt_length: int) -> int:
        """Returns how many tokens the reply may have. Refuses a prompt that is too long."""
        if prompt_length >= self.context_size:
            raise self._too_long(f"{prompt_length} tokens")
        max_prompt_tokens = call.params.max_prompt_tokens
        if max_prompt_tokens and prompt_length > max_prompt_tokens:
            raise RequestError(
                f"The prompt has {prompt_length} tokens, over the limit of {max_prompt_tokens}.",
                "messages",
                CONTEXT_FULL,
            )
        return int(min(self._setting(call, "max_tokens"), self.context_size - prompt_length))

    def next_rows(self, rows: Rows, token: Later[int]) -> Rows:
        return {"ids": [token]}

    def usual_sampling(self) -> Sampling:
        return Sampling(0, *(getattr(self.settings, name) for name in _SAMPLING_SETTINGS))

    @op(outputs=2)
    def prefill(
        self, call: Call, rows: Rows, context: KVContext | None
    ) -> Generator[Job, Extended, tuple[Any, ...]]:
        """Prefills all but the prompt's last row, if another worker is to decode.

        Otherwise it does nothing, and the first `think` prefills the whole prompt.
        """
        if not call.hands_over or len(rows["ids"]) == 1:
            return rows, context
        leading = {name: values[:-1] for name, values in rows.items()}
        keys = leading.pop("keys", leading["ids"])
        sampling = self.usual_sampling()
        extended = yield self.engine.extend(context, leading, keys=keys, sampling=sampling)

        last_row = {name: values[-1:] for name, values in rows.items()}
        last_row["seen"] = list(set(rows["ids"]))
        return last_row, extended.context

    @op(outputs=4)
    def think(
        self, call: Call, rows: Rows, context: KVContext | None
    ) -> Generator[Job, Extended, tuple[Any, ...]]:
        """Decodes one token.

        Returns the next rows, the context, the `SampledToken` (None for the end token), and whether
        the reply ends.
        """
        inputs = dict(rows)
        keys = inputs.pop("keys", rows["ids"])
        seen = inputs.pop("seen", None) or list(set(rows["ids"]))
        earlier = inputs.pop("recent", None) or Later(list)
        sampling = Sampling(
            seed=call.seed,
            temperature=self._setting(call, "temperature"),
            top_k=self._setting(call, "top_k"),
            top_p=self._setting(call, "top_p"),
            repetition_penalty=self._setting(call, "repetition_penalty"),
            penalised=seen,
        )
        extended = yield self.engine.extend(context, inputs, keys=keys, sampling=sampling)

        token = extended.sampled.item()
        is_end = functools.partial(self._is_end, call)
        following = dict(self.next_rows(rows, token))
        following["seen"] = sampling.repetition_penalty != 1 and remember(seen, token)
        sampled = sampled_token(self.engine, extended, is_end, self._backend, call.params.logprobs)
        if not call.params.stop:
            return following, extended.context, sampled, token.map(is_end)

        # A token has at least one byte, so a stop string fits in this many tokens.
        window = 1 + max(len(stop.encode()) for stop in call.params.stop)
        recent = token.map(lambda token: [*earlier.value, token][-window:])
        following["recent"] = recent
        ends = recent.map(lambda ids: is_end(ids[-1]) or self._has_stop(call, ids))
        return following, extended.context, sampled, ends

    @op(outputs=4)
    def spell(self, call: Call, chunk: Chunk) -> tuple[Items, ...]:
        """Detokenizes a token. An empty chunk flushes what has been held back.

        Returns text, an item of logprobs for each item of text, tool calls, and the text's tokens.
        """
        state = call.state
        if not call.index:
            syntax = self.template.call_syntax if call.params.tools else None
            opening = self._opening(call)
            state["detokenizer"] = Detokenizer(self._backend, call.params.stop, syntax, opening)
            state["logprobs"] = []

        detokenizer: Detokenizer = state["detokenizer"]
        if chunk.new:
            text, released, calls = detokenizer.add(chunk.new[0])
        else:
            call.finish()
            text, released, calls = detokenizer.finish()

        # Logprobs wait until there is text to go with them.
        logprobs = state["logprobs"] + [each for _, each in released if each]
        state["logprobs"] = [] if text else logprobs
        tokens = [token for token, _ in released]
        sends_logprobs = text and call.params.logprobs is not None
        return (
            Items([text] if text else []),
            Items([logprobs] if sends_logprobs else []),
            Items(calls),
            Items(tokens),
        )

    @op()
    def count(
        self, call: Call, reply: list[SampledToken], last: Rows, context: KVContext
    ) -> dict[str, Any]:
        """Returns the reply's usage."""
        ended = self._is_end(call, last["ids"][0].value)
        stopped = ended or ("recent" in last and self._has_stop(call, last["recent"].value))
        # The last token sampled is not in the context. It is in `reply` unless it is the end token.
        reply_in_context = len(reply) if ended else len(reply) - 1
        return {
            "prompt_tokens": context.length - reply_in_context,
            "cached_tokens": context.reused,
            "completion_tokens": len(reply),
            "token_ids": [token for token, _ in reply],
            "finish_reason": "stop" if stopped else "length",
        }

    @property
    def _backend(self) -> Any:
        return self.template.tokenizer.backend_tokenizer

    def _opening(self, call: Call) -> str:
        """Returns the text with which the reply must start, if `tool_choice` forces a call."""
        syntax = self.template.call_syntax
        if not syntax or call.params.tool_choice == "auto":
            return ""
        return syntax.opening(call.params.chosen_tool)

    def _is_end(self, call: Call, token: int) -> bool:
        return token in self.stop_ids and not call.params.ignore_eos

    def _has_stop(self, call: Call, ids: list[int]) -> bool:
        text = self._backend.decode(ids)
        return any(stop in text for stop in call.params.stop)

    def _setting(self, call: Call, name: str) -> Any:
        value = getattr(call.params, name)
        return getattr(self.settings, name) if value is None else value

    def _too_long(self, size: str) -> RequestError:
        return RequestError(
            f"The prompt has {size}, which leaves no room for a reply in the context of "
            f"{self.context_size} tokens.",
            "messages",
            CONTEXT_FULL,
        )
