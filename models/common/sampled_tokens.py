"""A sampled token before detokenization, with its logprobs if the request asked for them."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

from streamflow.engines import AutoregressiveEngine, Extended, Later

Logprobs = dict[str, Any]
"""A token's `id`, `token`, `bytes` and `logprob`, and the likeliest tokens as `top_logprobs`."""
SampledToken = tuple[int, Logprobs | None]
"""A token's id, and its logprobs."""


def sampled_token(
    engine: AutoregressiveEngine,
    extended: Extended,
    ends: Callable[[int], bool],
    tokenizer: Any,
    top_logprobs: int | None,
) -> Later[SampledToken | None]:
    """Returns the step's token, or None for a token that `ends` the text.

    The token has logprobs unless `top_logprobs` is None.
    """
    token = extended.sampled.item()
    if top_logprobs is None:
        return token.map(lambda token: None if ends(token) else (token, None))

    def with_logprobs(logits: Tensor) -> SampledToken | None:
        if ends(token.value):
            return None
        return token.value, _logprobs(logits, token.value, top_logprobs, tokenizer)

    return engine.fetch(extended.outputs["logits"]).map(with_logprobs)


def _logprobs(logits: Tensor, token: int, top_logprobs: int, tokenizer: Any) -> Logprobs:
    logprobs = logits.float().log_softmax(-1).clamp(min=-9999)  # JSON has no infinity

    def entry(token: int) -> Logprobs:
        encoded = _token_bytes(tokenizer, token)
        return {
            "token": encoded.decode(errors="replace"),
            "bytes": list(encoded),
            "logprob": logprobs[token].item(),
        }

    likeliest = logprobs.topk(top_logprobs).indices.tolist()
    return entry(token) | {"id": token, "top_logprobs": list(map(entry, likeliest))}


def _token_bytes(tokenizer: Any, token: int) -> bytes:
    piece = tokenizer.id_to_token(token) or ""
    text = tokenizer.decode([token], skip_special_tokens=False)
    if "\ufffd" not in text:
        # Decoded alone, a SentencePiece token loses its leading space.
        if piece.startswith("\u2581"):
            text = piece.replace("\u2581", " ")
        return text.encode()

    # The token is part of a character: a SentencePiece byte, or a piece of byte-level BPE.
    if piece.startswith("<0x"):
        return bytes.fromhex(piece[3:-1])
    return b"".join(_byte_of_character().get(character, character.encode()) for character in piece)


@functools.cache
def _byte_of_character() -> dict[str, bytes]:
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    return {character: bytes([byte]) for byte, character in bytes_to_unicode().items()}
