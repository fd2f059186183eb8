"""Text to token ids, from any thread and with the GIL released."""

import re
from collections.abc import Collection, Iterable
from itertools import groupby
from typing import Any

import tokenizers

_SLICE_CHARACTERS = 8192


class TextEncoder:
    """transformers' `encode` switches the tokenizer's settings at each call, so threads cannot
    share it.
    """

    def __init__(self, tokenizer: Any) -> None:
        added = [token for _, token in sorted(tokenizer.added_tokens_decoder.items())]
        # Tags such as <tool_call> steer the model too, though the tokenizer does not call them
        # special.
        self.controls = [
            token.content
            for token in added
            if token.special or re.fullmatch(r"<.+>", token.content)
        ]
        self.control_pattern = re.compile(_any_of(self.controls) if self.controls else "(?!)")
        self._with_controls = _view(tokenizer.backend_tokenizer, added, ())
        self._plain = _view(tokenizer.backend_tokenizer, added, set(self.controls))

    def with_controls(self, texts: list[str]) -> list[list[int]]:
        """A control token's name becomes that token."""
        return [
            each.ids
            for each in self._with_controls.encode_batch_fast(texts, add_special_tokens=False)
        ]

    def plain(self, texts: list[str]) -> list[list[int]]:
        """A control token's name is spelt out, like any other text."""
        return [each.ids for each in self._plain.encode_batch_fast(texts, add_special_tokens=False)]

    def is_far_over(self, text: str, most_tokens: int) -> bool:
        """Whether it has twice that many tokens.

        It reads a slice at a time, and stops as soon as it knows.
        """
        if len(text) <= _SLICE_CHARACTERS:
            return False
        count = 0
        for start in range(0, len(text), _SLICE_CHARACTERS):
            (ids,) = self.plain([text[start : start + _SLICE_CHARACTERS]])
            count += len(ids)
            if count > 2 * most_tokens:
                return True
        return False


def _view(
    backend: tokenizers.Tokenizer, added: list[Any], spelt_out: Collection[str]
) -> tokenizers.Tokenizer:
    """A tokenizer with settings of its own, and no padding or truncation, that shares `backend`'s
    vocabulary.
    """
    view = tokenizers.Tokenizer(backend.model)
    view.normalizer = backend.normalizer
    view.pre_tokenizer = backend.pre_tokenizer
    view.encode_special_tokens = True
    tokens = []
    for token in added:  # in the order of their ids, so that they get the same ones
        options = {
            name: getattr(token, name) for name in ("single_word", "lstrip", "rstrip", "normalized")
        }
        tokens.append(
            tokenizers.AddedToken(token.content, special=token.content in spelt_out, **options)
        )
    view.add_tokens(tokens)
    return view


def _any_of(words: Iterable[str]) -> str:
    """A pattern for the longest of them.

    It is a trie, so that hundreds of words cost no more to look for than one.
    """
    ordered = sorted(words)
    branches = [
        re.escape(first) + _any_of(word[1:] for word in group)
        for first, group in groupby(ordered, lambda word: word[:1])
        if first
    ]
    if "" in ordered:
        branches.append("")
    return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches)})"
