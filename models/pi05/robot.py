"""The node that knows a checkpoint's conventions: its statistics, cameras and tokenizer. It has no weights."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import sentencepiece
import tokenizers

from streamflow import CheckpointError, RequestError
from streamflow.checkpoints import TransformersFolder
from streamflow.graph import op
from streamflow.model import Call, Component, Memory, NodeSettings, Setup

from .checkpoint import CHECKPOINT, Config
from .observations import ALOHA_RESET_POSE, Conventions
from .statistics import Statistics, lerobot_steps, read_statistics

_BOS = 2
_SLOTS = [f"observation.images.{name}_0_rgb" for name in ("base", "left_wrist", "right_wrist")]
_ROBOT_OF_ASSET = {"droid": "droid", "libero": "libero", "trossen": "aloha"}
_TOKENIZER_FILES = ("tokenizer.model", "paligemma_tokenizer.model", "tokenizer.json")
_TOKENIZER_ADVICE = (
    "Set `nodes.robot.tokenizer` to PaliGemma's tokenizer.model or tokenizer.json, or to google/paligemma-3b-pt-224."
)


class RobotSettings(NodeSettings):
    statistics: str | None = None
    tokenizer: str | None = None
    robot: Literal["droid", "libero", "aloha", "lerobot"] | None = None
    state_in_prompt: bool | None = None
    pad_state: bool = False
    adapt_aloha: bool | None = None
    relative_actions: tuple[int, ...] = ()


def _tokenizer_file(folder: Path, named: str | None) -> Path:
    def found_in(place: Path) -> Path | None:
        return next((path for path in (place, *(place / name for name in _TOKENIZER_FILES)) if path.is_file()), None)

    if own := found_in(folder):
        return own
    if not named:
        raise CheckpointError(f"{folder} has no tokenizer. {_TOKENIZER_ADVICE}")
    try:
        local = folder / Path(named).expanduser()
        is_path = local.exists() or named.startswith((".", "/", "~"))
        if found := found_in(local if is_path else TransformersFolder().fetch(named, weights=False)):
            return found
    except CheckpointError as error:
        raise CheckpointError(f"{folder} has no tokenizer, and {error} {_TOKENIZER_ADVICE}") from None
    raise CheckpointError(f"{folder} has no tokenizer, and neither has {named}. {_TOKENIZER_ADVICE}")


def _encoder(path: Path) -> Callable[[str], list[int]]:
    try:
        if path.suffix != ".json":
            return sentencepiece.SentencePieceProcessor(model_file=str(path)).encode
        tokenizer = tokenizers.Tokenizer.from_file(str(path))
    except Exception as error:  # tokenizers raises nothing more specific
        raise CheckpointError(f"Cannot read the tokenizer {path}: {error}") from None
    tokenizer.encode_special_tokens = True
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return lambda text: tokenizer.encode(text, add_special_tokens=False).ids


class Robot(Component):
    Settings = RobotSettings
    checkpoints = (CHECKPOINT,)

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        config, settings, made_up = Config(setup), setup.settings, setup.random_weights
        steps, _ = lerobot_steps(config.folder, "pre"), lerobot_steps(config.folder, "post")
        statistics = Statistics(None, None) if made_up else read_statistics(config.folder, settings.statistics)
        self._encode = str.encode if made_up else _encoder(_tokenizer_file(config.folder, settings.tokenizer))
        self._most_tokens = config.keys.get("tokenizer_max_length", 200)
        is_openpi = config.is_openpi or (bool(statistics.asset) and "type" not in config.keys)  # that key is lerobot's
        features = config.keys.get("input_features", {})
        self._conventions = Conventions(
            robot=settings.robot or _ROBOT_OF_ASSET.get(statistics.asset or ""),
            is_openpi=is_openpi,
            state=statistics.state,
            action=statistics.action,
            cameras=[key for key, feature in features.items() if feature.get("type") == "VISUAL"] or _SLOTS,
            renamed=steps.get("rename_observations_processor", {}).get("config", {}).get("rename_map", {}),
            state_in_prompt=settings.state_in_prompt,
            pad_state=settings.pad_state,
            adapt_aloha=is_openpi if settings.adapt_aloha is None else settings.adapt_aloha,
            relative_actions=list(settings.relative_actions),
        )

    @classmethod
    def estimate(cls, setup: Setup) -> Memory:
        cls(setup)  # so that what is missing is reported before any weight is downloaded
        return Memory()

    def facts(self) -> dict[str, Any]:
        metadata = {"reset_pose": ALOHA_RESET_POSE} if self._conventions.robot == "aloha" else {}
        return {"conventions": self._conventions._asdict(), "policy_metadata": metadata}

    @op()
    def tokenize(self, call: Call, pieces: list[str]) -> list[int]:
        tokens = [_BOS, *(token for piece in pieces for token in self._encode(piece))]
        if len(tokens) > self._most_tokens:  # cutting it short would drop the end of the state
            raise RequestError(
                f"The prompt has {len(tokens)} tokens, over the limit of {self._most_tokens}.", "observation"
            )
        return tokens
