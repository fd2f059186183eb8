"""Finds and loads PaliGemma's tokenizer, which a checkpoint may not include."""

from collections.abc import Callable
from pathlib import Path

import sentencepiece
import tokenizers

from streamflow import CheckpointError
from streamflow.checkpoints import TransformersFolder

_TOKENIZER_FILES = ("tokenizer.model", "paligemma_tokenizer.model", "tokenizer.json")
_TOKENIZER_ADVICE = (
    "Set `nodes.robot.tokenizer` to PaliGemma's tokenizer.model or tokenizer.json, "
    "or to google/paligemma-3b-pt-224."
)


def find_tokenizer(folder: Path, named: str | None) -> Path:
    """Returns the checkpoint's own tokenizer file, or else that of the `named` path or model."""
    # lerobot saves it in a subfolder.
    own = _file_in(folder) or _file_in(folder / "tokenizer")
    if own:
        return own
    if not named:
        raise CheckpointError(f"{folder} has no tokenizer. {_TOKENIZER_ADVICE}")

    location = folder / Path(named).expanduser()
    is_path = location.exists() or named.startswith((".", "/", "~"))
    if not is_path:
        try:
            location = TransformersFolder().fetch(named, weights=False)
        except CheckpointError as error:
            raise CheckpointError(
                f"{folder} has no tokenizer, and {error} {_TOKENIZER_ADVICE}"
            ) from None
    found = _file_in(location)
    if not found:
        raise CheckpointError(
            f"{folder} has no tokenizer, and neither has {named}. {_TOKENIZER_ADVICE}"
        )
    return found


def _file_in(location: Path) -> Path | None:
    candidates = [location, *(location / name for name in _TOKENIZER_FILES)]
    return next((path for path in candidates if path.is_file()), None)


def load_encoder(path: Path) -> Callable[[str], list[int]]:
    try:
        if path.suffix != ".json":
            return sentencepiece.SentencePieceProcessor(model_file=str(path)).encode
        tokenizer = tokenizers.Tokenizer.from_file(str(path))
    except Exception as error:  # tokenizers raises nothing more specific
        raise CheckpointError(f"Cannot read the tokenizer {path}: {error}") from None
    tokenizer.encode_special_tokens = True
    tokenizer.no_padding()
    tokenizer.no_truncation()
    # Unlike `encode`, this method releases the GIL.
    return lambda text: tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids
