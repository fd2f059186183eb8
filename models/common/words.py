"""A sampled token on its way to being text, with its probability if the request asked for that."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

from streamflow.engines import AutoregressiveEngine, Extended, Later

Odds = dict[str, Any]
"""`id`, `token`, `bytes`, `logprob`, and the likeliest tokens as `top_logprobs`."""
Word = tuple[int, Odds | None]


def sampled_word(
    engine: AutoregressiveEngine,
    extended: Extended,
    ends: Callable[[int], bool],
    tokenizer: Any,
    others: int | None,
) -> Later[Word | None]:
    """None for a token that `ends` the text.

    It has odds, with so many `others`, unless that is None.
    """
    token = extended.sampled.item()
    if others is None:
        return token.map(lambda token: None if ends(token) else (token, None))
    logits = engine.fetch(extended.outputs["logits"])
    return logits.map(
        lambda row: (
            None if ends(token.value) else (token.value, _odds(row, token.value, others, tokenizer))
        )
    )


def _odds(logits: Tensor, token: int, others: int, tokenizer: Any) -> Odds:
    logprobs = logits.float().log_softmax(-1).clamp(min=-9999)  # JSON has no infinity

    def entry(token: int) -> Odds:
        spelt = _token_bytes(tokenizer, token)
        return {
            "token": spelt.decode(errors="replace"),
            "bytes": list(spelt),
            "logprob": logprobs[token].item(),
        }

    return entry(token) | {
        "id": token,
        "top_logprobs": list(map(entry, logprobs.topk(others).indices.tolist())),
    }


def _token_bytes(tokenizer: Any, token: int) -> bytes:
    piece = tokenizer.id_to_token(token) or ""
    text = tokenizer.decode([token], skip_special_tokens=False)
    if "\ufffd" not in text:  # alone, a SentencePiece token loses its leading space
        return (
            piece.replace("\u2581", " ").encode() if piece.startswith("\u2581") else text.encode()
        )
    if piece.startswith("<0x"):
        return bytes.fromhex(piece[3:-1])
    return b"".join(_byte_of_character().get(character, character.encode()) for character in piece)


@functools.cache
def _byte_of_character() -> dict[str, bytes]:
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    return {character: bytes([byte]) for byte, character in bytes_to_unicode().items()}
