"""What every node that writes a reply, token by token, has in common."""

from collections.abc import Collection, Generator, Mapping
from typing import Any

from pydantic import Field
from tokenizers.decoders import DecodeStream

from streamflow import RequestError
from streamflow.chunk_policies import Chunk
from streamflow.engines import AutoregressiveEngine, Extended, Job, KVContext, Sampling
from streamflow.graph import Items, op
from streamflow.model import Call, Component, EngineSettings

from .chat_template import ChatTemplate
from .conversation import Message

Rows = Mapping[str, Any]
"""A step's row inputs, `ids` among them. `keys`, if present, identify the rows in place of the ids."""

_MOST_CHARACTERS_PER_TOKEN = 32


class WriterSettings(EngineSettings):
    max_tokens: int = Field(1024, ge=1)
    temperature: float = Field(0.0, ge=0, le=2)
    top_k: int = Field(50, ge=0, lt=2**31)
    top_p: float = Field(1.0, gt=0, le=1)
    repetition_penalty: float = Field(1.0, ge=0.1, le=10)


class Writer(Component):
    """A subclass sets these attributes, and has an op that makes the prompt."""

    engine: AutoregressiveEngine
    template: ChatTemplate
    context_size: int
    stop_ids: Collection[int]

    def encode(self, messages: list[Message]) -> list[Any]:
        """The prompt's ids, with each part that is not text left as it is, in its place."""
        characters = sum(len(part) for message in messages for part in message["content"] if isinstance(part, str))
        if characters > self.context_size * _MOST_CHARACTERS_PER_TOKEN:  # tokenising it would stall every request
            raise self._too_long(f"{characters} characters")
        return self.template.encode(messages)

    def token_limit(self, call: Call, prompt_length: int) -> int:
        if prompt_length >= self.context_size:
            raise self._too_long(f"{prompt_length} tokens")
        return int(min(self._setting(call, "max_tokens"), self.context_size - prompt_length))

    def next_rows(self, rows: Rows, token: int) -> Rows:
        return {"ids": [token]}

    @op(outputs=4)
    def think(self, call: Call, rows: Rows, context: KVContext | None) -> Generator[Job, Extended, tuple[Any, ...]]:
        """One token: the next rows and context, the token unless it ends the reply, and whether it does."""
        seen = call.state.setdefault("seen", set())
        seen.update(rows["ids"])
        knobs = (self._setting(call, name) for name in ("temperature", "top_k", "top_p", "repetition_penalty"))
        sampling = Sampling(call.seed, *knobs, penalised=seen)  # type: ignore[misc]
        inputs = dict(rows)
        keys = inputs.pop("keys", rows["ids"])
        extended = yield self.engine.extend(context, inputs, keys=keys, sampling=sampling)
        token = extended.token
        stop = self._stops(call, token)
        return self.next_rows(rows, token), extended.context, None if stop else token, stop

    @op()
    def spell(self, call: Call, tokens: Chunk) -> str | Items:
        """The text that a token completes, which is none within a character. An empty chunk flushes what is left."""
        if not call.index:
            call.state.update(decoder=DecodeStream(skip_special_tokens=True), unspelt=[])
        tokenizer, unspelt = self.template.tokenizer.backend_tokenizer, call.state["unspelt"]
        if not tokens.new:
            call.finish()
            return tokenizer.decode(unspelt) or Items()
        unspelt += tokens.new
        if text := call.state["decoder"].step(tokenizer, tokens.new[0]):
            unspelt.clear()
        return text or Items()

    @op()
    def count(self, call: Call, reply: list[int], last: Rows, context: KVContext) -> dict[str, Any]:
        stopped = self._stops(call, last["ids"][0])
        return {
            "prompt_tokens": context.length - len(reply) + (not stopped),  # the last token sampled has no entry
            "cached_tokens": context.reused,
            "completion_tokens": len(reply),
            "token_ids": reply,
            "finish_reason": "stop" if stopped else "length",
        }

    def _stops(self, call: Call, token: int) -> bool:
        return token in self.stop_ids and not call.params.ignore_eos

    def _setting(self, call: Call, name: str) -> Any:
        value = getattr(call.params, name)
        return getattr(self.settings, name) if value is None else value

    def _too_long(self, size: str) -> RequestError:
        return RequestError(
            f"The prompt has {size}, which leaves no room for a reply in the context of {self.context_size} tokens.",
            "messages",
        )
