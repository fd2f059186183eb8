"""Messages to token ids, by a checkpoint's own template."""

import itertools
import secrets
from collections.abc import Mapping
from typing import Any

import jinja2
import tokenizers

from streamflow import RequestError
from streamflow.checkpoints import has_tokenizer, read_json, read_tokenizer
from streamflow.model import Setup

from .conversation import Message
from .text_encoder import TextEncoder
from .tool_calls import learn_syntax, one_call_a_turn, takes_parallel_calls


class ChatTemplate:
    """Its methods may be called from several threads at once, and take time in proportion to their
    text.
    """

    def __init__(self, tokenizer: Any, fallback: str, **variables: Any) -> None:
        """`fallback` is for a checkpoint with no template. The template sees `variables`."""
        self.tokenizer = tokenizer
        self.encoder = TextEncoder(tokenizer)
        self._options = {
            "chat_template": None if tokenizer.chat_template else fallback,
            **variables,
        }
        # While the template runs, an index between two marks stands for what it must not see as
        # text.
        self._mark = f"\ue000{secrets.token_hex(8)}\ue000"
        self._spelt_controls = self.encoder.plain(self.encoder.controls)
        self._stand_ins = {
            name: self._stand_in(index) for index, name in enumerate(self.encoder.controls)
        }
        self.call_syntax = learn_syntax(self._render)
        self._takes_parallel_calls = takes_parallel_calls(self._render)

    def encode(
        self, messages: list[Message], tools: list[dict[str, Any]] | None = None, opening: str = ""
    ) -> list[Any]:
        """Ids, and in their places the parts that are not text.

        A control token's name in a message stays text.

        `opening` is the start of the reply.
        """
        held: list[list[Any]] = list(self._spelt_controls)
        if not self._takes_parallel_calls:
            messages = one_call_a_turn(messages)
        flat = [self._flattened(message, held) for message in messages]
        try:
            text = self._render(flat, self._escaped(tools) or None) + opening
        except jinja2.TemplateError as error:
            raise RequestError(
                f"The model's chat template refused the messages: {error}", "messages"
            ) from None

        pieces = text.split(self._mark)
        texts = list(dict.fromkeys(pieces[::2]))
        ids_of = dict(zip(texts, self.encoder.with_controls(texts), strict=True))
        encoded: list[Any] = []
        for index, piece in enumerate(pieces):
            encoded += held[int(piece)] if index % 2 else ids_of[piece]
        return encoded

    def plain(self, text: str) -> list[int]:
        """Ids for text alone: none of them is a control token."""
        return self.encoder.plain([text])[0]

    def _stand_in(self, index: int) -> str:
        return f"{self._mark}{index}{self._mark}"

    def _flattened(self, message: Message, held: list[list[Any]]) -> Message:
        """With one string as its content. Its media are added to `held`."""
        content = []
        for is_text, run in itertools.groupby(
            message["content"], key=lambda part: isinstance(part, str)
        ):
            if is_text:
                content.append(self._escaped("".join(run)))
            else:
                content.append(self._stand_in(len(held)))
                held.append(list(run))
        flat = message | {"content": "".join(content)}
        return flat | {
            key: self._escaped(message[key]) for key in message.keys() - {"role", "content"}
        }

    def _escaped(self, value: Any) -> Any:
        if isinstance(value, str):
            return self.encoder.control_pattern.sub(lambda name: self._stand_ins[name[0]], value)
        if isinstance(value, dict):
            return {self._escaped(key): self._escaped(part) for key, part in value.items()}
        if isinstance(value, list | tuple):
            return [self._escaped(part) for part in value]
        return value

    def _render(self, messages: list[Message], tools: list[dict[str, Any]] | None) -> str:
        options = {
            "tools": tools,
            "add_generation_prompt": True,
            "tokenize": False,
            **self._options,
        }
        # Llama 3's templates take whatever follows the system message for the user's, and put the
        # tools in it.
        roles = [message["role"] for message in messages[:2]]
        if roles[:1] != ["user"] and roles != ["system", "user"]:
            options["tools_in_user_message"] = False
        return str(self.tokenizer.apply_chat_template(messages, **options))


def load_tokenizer(
    setup: Setup,
    checkpoint: str,
    size: int,
    words: Mapping[str, int] | None = None,
    family: str | None = None,
) -> Any:
    """The checkpoint's.

    Random weights may come with none, and then get one of bytes and these `words`.
    """
    folder = setup.checkpoints[checkpoint]
    if setup.random_weights and not has_tokenizer(folder):
        return _byte_tokenizer(size, words or {})
    tokenizer = read_tokenizer(folder, family)
    # A multimodal checkpoint keeps its template with the processor, where the tokenizer does not
    # look.
    tokenizer.chat_template = tokenizer.chat_template or read_json(
        folder / "chat_template.json"
    ).get("chat_template")
    return tokenizer


def _byte_tokenizer(size: int, words: Mapping[str, int]) -> Any:
    from transformers import PreTrainedTokenizerFast

    byte_level = tokenizers.pre_tokenizers.ByteLevel
    spellings = sorted(byte_level.alphabet()) + [f"\u0120t{token}" for token in range(256, size)]
    for word, token in words.items():
        spellings[token] = word
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE({word: token for token, word in enumerate(spellings)}, [])
    )
    backend.pre_tokenizer = byte_level(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_tokens(list(words))
    return PreTrainedTokenizerFast(tokenizer_object=backend)
