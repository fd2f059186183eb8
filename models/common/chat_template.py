"""Messages to token ids, by a checkpoint's own template."""

import itertools
import re
import secrets
from collections.abc import Mapping
from typing import Any

import jinja2
import tokenizers

from streamflow import RequestError
from streamflow.checkpoints import has_tokenizer, read_json, read_tokenizer
from streamflow.model import Setup

from .conversation import Message
from .tool_calls import learn_syntax


class ChatTemplate:
    def __init__(self, tokenizer: Any, fallback: str, **variables: Any) -> None:
        """`fallback` is for a checkpoint with no template. The template sees `variables`."""
        self.tokenizer = tokenizer
        self._options = {"chat_template": None if tokenizer.chat_template else fallback, **variables}
        added = tokenizer.added_tokens_decoder.values()
        # Tags such as <tool_call> steer the model too, though the tokenizer does not call them special.
        tags = [token.content for token in added if not token.special and re.fullmatch(r"<.+>", token.content)]
        controls = [*tags, *(token.content for token in added if token.special)]
        self._control = re.compile("|".join(map(re.escape, sorted(controls, key=len, reverse=True))) or "(?!)")
        self._inside_tag = re.compile("|".join(f"(?<=<)(?={re.escape(tag[1:])})" for tag in tags) or "(?!)")
        self._mark = f"\ue000{secrets.token_hex(8)}\ue000"
        self.call_syntax = learn_syntax(self._render)

    def encode(
        self, messages: list[Message], tools: list[dict[str, Any]] | None = None, opening: str = ""
    ) -> list[Any]:
        """Ids, and in their places the parts that are not text. A control token's name in a message stays text.

        `opening` is the start of the reply.
        """
        held: list[list[Any]] = []

        def hold(items: list[Any]) -> str:
            held.append(items)
            return f"{self._mark}{len(held) - 1}{self._mark}"

        def escape(value: Any) -> Any:
            if isinstance(value, dict):
                return {escape(key): escape(part) for key, part in value.items()}
            if isinstance(value, list):
                return list(map(escape, value))
            return self._control.sub(lambda name: hold(self.plain(name[0])), value) if isinstance(value, str) else value

        def flatten(parts: list[Any]) -> str:
            return "".join(
                escape("".join(run)) if is_text else hold(list(run))
                for is_text, run in itertools.groupby(parts, key=lambda part: isinstance(part, str))
            )

        flat = [escape(message | {"content": None}) | {"content": flatten(message["content"])} for message in messages]
        try:
            text = self._render(flat, escape(tools) or None) + opening
        except jinja2.TemplateError as error:
            raise RequestError(f"The model's chat template refused the messages: {error}", "messages") from None
        encoded: list[Any] = []
        for index, piece in enumerate(text.split(self._mark)):
            encoded += held[int(piece)] if index % 2 else self._ids(piece, split_special_tokens=False)
        return encoded

    def plain(self, text: str) -> list[int]:
        """Ids for text alone: none of them is a control token."""
        return [
            token for piece in self._inside_tag.split(text) for token in self._ids(piece, split_special_tokens=True)
        ]

    def _render(self, messages: list[Message], tools: list[dict[str, Any]] | None) -> str:
        options = {"tools": tools, "add_generation_prompt": True, "tokenize": False, **self._options}
        return str(self.tokenizer.apply_chat_template(messages, **options))

    def _ids(self, text: str, **options: bool) -> list[int]:
        return list(self.tokenizer.encode(text, add_special_tokens=False, verbose=False, **options))


def load_tokenizer(
    setup: Setup, checkpoint: str, size: int, words: Mapping[str, int] | None = None, family: str | None = None
) -> Any:
    """The checkpoint's. Random weights may come with none, and then get one of bytes and these `words`."""
    folder = setup.checkpoints[checkpoint]
    if setup.random_weights and not has_tokenizer(folder):
        return _byte_tokenizer(size, words or {})
    tokenizer = read_tokenizer(folder, family)
    # A multimodal checkpoint keeps its template with the processor, where the tokenizer does not look.
    tokenizer.chat_template = tokenizer.chat_template or read_json(folder / "chat_template.json").get("chat_template")
    return tokenizer


def _byte_tokenizer(size: int, words: Mapping[str, int]) -> Any:
    from transformers import PreTrainedTokenizerFast

    byte_level = tokenizers.pre_tokenizers.ByteLevel
    spellings = sorted(byte_level.alphabet()) + [f"\u0120t{token}" for token in range(256, size)]
    for word, token in words.items():
        spellings[token] = word
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({word: token for token, word in enumerate(spellings)}, []))
    backend.pre_tokenizer, backend.decoder = byte_level(add_prefix_space=False), tokenizers.decoders.ByteLevel()
    backend.add_tokens(list(words))
    return PreTrainedTokenizerFast(tokenizer_object=backend)
