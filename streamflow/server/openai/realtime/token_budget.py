"""How much of the model's context a conversation may fill."""

import json

from ...served import ServedModel
from .items import Item
from .settings import Settings

_REPLY_TOKENS = 1024
_HEADROOM = 0.85
_SHARE_OF_CACHE = 0.9


def prompt_budget(served: ServedModel, settings: Settings) -> int | None:
    """Returns the longest prompt that leaves room for a reply, or None if there is no telling."""
    context_size = served.facts.get("context_size")
    if not context_size or settings.task not in served.tasks:
        return None
    if not served.has_param(settings.task, "max_prompt_tokens"):
        return None

    max_tokens = settings.max_output_tokens
    reply_tokens = max_tokens if isinstance(max_tokens, int) else _REPLY_TOKENS
    budget: int = context_size - min(reply_tokens, context_size // 4)
    if limit := settings.retention.token_limits.post_instructions:
        preamble = Item("system", [settings.instructions, json.dumps(settings.tools)])
        return min(budget, limit + int(preamble.estimate_tokens(transcribed=True)))
    return budget


def trim_threshold(served: ServedModel, settings: Settings) -> int | None:
    """The length of prompt past which a shorter history is prepared.

    Replies use the long history until the short one is prefilled. So there must be room for more
    turns, and for both histories in a KV cache that may be no larger than the context.
    """
    budget = prompt_budget(served, settings)
    if budget is None:
        return None
    cache_tokens = _SHARE_OF_CACHE * served.facts["context_size"]
    both_fit = cache_tokens / (1 + settings.retention.retention_ratio)
    return max(int(min(_HEADROOM * budget, both_fit)), 1)
