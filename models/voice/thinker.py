"""The node that writes the reply."""

import json
from collections.abc import Generator, Iterator
from typing import Any

import jinja2
from pydantic import Field
from tokenizers.decoders import DecodeStream

from streamflow import RequestError
from streamflow.checkpoints import Weights, read_tokenizer
from streamflow.engines import Extended, Job, KVContext, Sampling
from streamflow.graph import Items, op
from streamflow.model import Call, Component, EngineSettings, Memory, Setup

from .causal_lm import CausalLM, read_lm_config

_PLAIN_TEMPLATE = "{{ bos_token or '' }}{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"
_MOST_CHARACTERS_PER_TOKEN = 32


class ThinkerSettings(EngineSettings):
    max_tokens: int = Field(256, ge=1)
    temperature: float = Field(0.3, ge=0, le=2)
    top_k: int = Field(50, ge=0, lt=2**31)
    top_p: float = Field(0.9, gt=0, le=1)
    repetition_penalty: float = Field(1.0, ge=0.1, le=10)


class Thinker(Component):
    Settings = ThinkerSettings
    checkpoints = ("llm",)

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        folder = setup.checkpoints["llm"]
        config = read_lm_config(folder)
        self._tokenizer = read_tokenizer(folder)
        self._tokenizer.chat_template = self._tokenizer.chat_template or _PLAIN_TEMPLATE
        model = CausalLM(Weights(folder, setup.dtype, setup.device), config)
        self.engine = setup.autoregressive_engine(model, model.kv_shape)
        self._context_size = min(config.max_position_embeddings, setup.settings.kv_cache_tokens)
        generation = folder / "generation_config.json"
        stops = [config.eos_token_id, self._tokenizer.eos_token_id]
        stops.append(json.loads(generation.read_bytes()).get("eos_token_id") if generation.exists() else None)
        self._stop_ids = {token for stop in stops for token in (stop if isinstance(stop, list) else [stop])}

    @classmethod
    def estimate(cls, setup: Setup) -> Memory:
        weights = Weights(None, setup.dtype, setup.device)
        model = CausalLM(weights, read_lm_config(setup.checkpoints["llm"]))
        return Memory(weights.bytes_taken, model.kv_shape.bytes_for(setup.settings.kv_cache_tokens, setup.dtype))

    def warm_up(self) -> Iterator[Job]:
        for rows in (24, 1):
            yield self.engine.extend(None, {"ids": [0] * rows}, sampling=Sampling(temperature=1, top_k=8))

    @op(outputs=2)
    def prompt(self, call: Call, pieces: list[str]) -> tuple[list[int], int]:
        """The prompt's ids, and the most tokens that the reply may have."""
        messages = [message.model_dump() for message in call.params.history]
        if call.params.system and not any(message["role"] == "system" for message in messages):
            messages.insert(0, {"role": "system", "content": call.params.system})
        messages.append({"role": "user", "content": "".join(pieces)})
        characters = sum(len(message["content"]) + 1 for message in messages)
        if characters > self._context_size * _MOST_CHARACTERS_PER_TOKEN:  # tokenising it would stall every request
            raise self._too_long(f"{characters} characters")
        try:
            ids = self._tokenizer.apply_chat_template(
                messages, add_generation_prompt=True, enable_thinking=False, return_dict=False
            )
        except jinja2.TemplateError as error:
            raise RequestError(f"The model's chat template refused the messages: {error}", "history") from None
        if len(ids) >= self._context_size:
            raise self._too_long(f"{len(ids)} tokens")
        return ids, min(self._setting(call, "max_tokens"), self._context_size - len(ids))

    @op(outputs=4)
    def think(self, call: Call, ids: list[int], context: KVContext | None) -> Generator[Job, Extended, tuple[Any, ...]]:
        """One token: the next ids and context, the token unless it ends the reply, and whether it does."""
        seen = call.state.setdefault("seen", set())
        seen.update(ids)
        knobs = (self._setting(call, name) for name in ("temperature", "top_k", "top_p", "repetition_penalty"))
        sampling = Sampling(call.seed, *knobs, penalised=seen)  # type: ignore[misc]
        extended = yield self.engine.extend(context, {"ids": ids}, keys=ids, sampling=sampling)
        token = extended.token
        stop = self._stops(call, token)
        return [token], extended.context, None if stop else token, stop

    @op()
    def spell(self, call: Call, token: int) -> str | Items:
        """The text that a token completes, which is none if it ends within a character."""
        if not call.index:
            call.state["decoder"] = DecodeStream(skip_special_tokens=True)
        return call.state["decoder"].step(self._tokenizer.backend_tokenizer, token) or Items()

    @op()
    def count(
        self, call: Call, reply: list[int], prompt: list[int], last: list[int], context: KVContext
    ) -> dict[str, Any]:
        return {
            "prompt_tokens": len(prompt),
            "cached_tokens": context.reused,
            "completion_tokens": len(reply),
            "token_ids": reply,
            "finish_reason": "stop" if self._stops(call, last[0]) else "length",
        }

    def _stops(self, call: Call, token: int) -> bool:
        return token in self._stop_ids and not call.params.ignore_eos

    def _setting(self, call: Call, name: str) -> Any:
        value = getattr(call.params, name)
        return getattr(self.settings, name) if value is None else value

    def _too_long(self, size: str) -> RequestError:
        return RequestError(
            f"The prompt has {size}, which leaves no room for a reply in the context of {self._context_size} tokens.",
            "text",
        )
