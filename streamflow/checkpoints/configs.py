"""Configs and tokenizers, read by transformers. It is imported late, since that takes seconds."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from ..errors import CheckpointError


def read_config(folder: Path, model_types: Collection[str]) -> Any:
    from transformers import AutoConfig, PreTrainedConfig

    try:
        stored, _ = PreTrainedConfig.get_config_dict(folder)
        if (model_type := stored.get("model_type")) not in model_types:
            raise CheckpointError(f"{folder} has model_type {model_type!r}; this node reads {', '.join(model_types)}.")
        if stored.get("quantization_config"):
            raise CheckpointError(f"{folder} is quantised, which is not supported.")
        return AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise CheckpointError(f"Cannot read the config in {folder}: {error}") from error


def read_tokenizer(folder: Path) -> Any:
    from transformers import AutoTokenizer

    # Given none of these, transformers builds an empty tokenizer without complaint.
    if not any((folder / name).exists() for name in ("tokenizer.json", "vocab.json", "tokenizer.model")):
        raise CheckpointError(f"{folder} has no tokenizer: it needs tokenizer.json, or vocab.json with merges.txt.")
    try:
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except (OSError, ValueError, ImportError) as error:
        raise CheckpointError(f"Cannot read the tokenizer in {folder}: {error}") from error
