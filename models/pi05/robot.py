"""The node that knows a checkpoint's conventions: its statistics, cameras and tokenizer.

It has no weights.
"""

import json
from collections.abc import Callable, Generator
from pathlib import Path
from typing import Any, Literal

import sentencepiece
import tokenizers
from pydantic import Field, NonNegativeInt

from streamflow import CheckpointError, RequestError
from streamflow.checkpoints import TransformersFolder
from streamflow.engines import Later, offload
from streamflow.graph import op
from streamflow.model import Call, Component, Memory, NodeSettings, Setup

from .action_space import read_action_space
from .checkpoint import CHECKPOINT, Config
from .observations import ALOHA_RESET_POSE, MAX_TASK_LENGTH, Conventions
from .statistics import Statistics, lerobot_steps, read_statistics

_BOS = 2
_SLOTS = [f"observation.images.{name}_0_rgb" for name in ("base", "left_wrist", "right_wrist")]
_TOKENIZER_FILES = ("tokenizer.model", "paligemma_tokenizer.model", "tokenizer.json")
_TOKENIZER_ADVICE = (
    "Set `nodes.robot.tokenizer` to PaliGemma's tokenizer.model or tokenizer.json, or to "
    "google/paligemma-3b-pt-224."
)


class RobotSettings(NodeSettings):
    statistics: str | None = None
    tokenizer: str | None = None
    robot: Literal["droid", "libero", "aloha", "lerobot"] | None = None
    state_in_prompt: bool | None = None
    pad_state: bool = False
    adapt_aloha: bool | None = None
    relative_actions: tuple[NonNegativeInt, ...] | None = None
    default_prompt: str | None = Field(None, max_length=MAX_TASK_LENGTH, pattern=r"\S")


def _tokenizer_file(folder: Path, named: str | None) -> Path:
    def found_in(place: Path) -> Path | None:
        return next(
            (
                path
                for path in (place, *(place / name for name in _TOKENIZER_FILES))
                if path.is_file()
            ),
            None,
        )

    if own := found_in(folder) or found_in(folder / "tokenizer"):  # lerobot saves it there
        return own
    if not named:
        raise CheckpointError(f"{folder} has no tokenizer. {_TOKENIZER_ADVICE}")
    try:
        local = folder / Path(named).expanduser()
        is_path = local.exists() or named.startswith((".", "/", "~"))
        if found := found_in(
            local if is_path else TransformersFolder().fetch(named, weights=False)
        ):
            return found
    except CheckpointError as error:
        raise CheckpointError(
            f"{folder} has no tokenizer, and {error} {_TOKENIZER_ADVICE}"
        ) from None
    raise CheckpointError(
        f"{folder} has no tokenizer, and neither has {named}. {_TOKENIZER_ADVICE}"
    )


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
    # It releases the GIL.
    return lambda text: tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids


def _policy_metadata(config: Config, robot: str | None) -> Any:
    """What openpi's server would greet a client with.

    ALOHA's moves its arms to the `reset_pose`.
    """
    if not config.training:
        return {"reset_pose": ALOHA_RESET_POSE} if robot == "aloha" else {}
    try:
        return json.loads(json.dumps(config.training.get("policy_metadata") or {}))
    except (TypeError, ValueError):
        raise CheckpointError(
            f"The `policy_metadata` that {config.folder} was trained with is not plain data."
        ) from None


class Robot(Component):
    Settings = RobotSettings
    checkpoints = (CHECKPOINT,)

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        config = Config(setup)
        settings = setup.settings
        made_up = setup.random_weights
        steps = lerobot_steps(config.folder, "pre")
        _ = lerobot_steps(config.folder, "post")
        statistics = (
            Statistics(None, None)
            if made_up
            else read_statistics(config.folder, settings.statistics)
        )
        self._encode = (
            str.encode if made_up else _encoder(_tokenizer_file(config.folder, settings.tokenizer))
        )
        self._most_tokens = (
            config.keys.get("tokenizer_max_length") or config.keys.get("max_token_len") or 200
        )
        action_space = read_action_space(config, statistics, settings)
        state_in_prompt = settings.state_in_prompt
        if state_in_prompt is None:
            state_in_prompt = config.keys.get("discrete_state_input")
        # That key is lerobot's.
        is_openpi = config.is_openpi or (bool(statistics.asset) and "type" not in config.keys)
        features = config.keys.get("input_features", {})
        self._conventions = Conventions(
            robot=action_space.robot,
            is_openpi=is_openpi,
            state=statistics.state,
            action=statistics.action,
            cameras=[key for key, feature in features.items() if feature.get("type") == "VISUAL"]
            or _SLOTS,
            renamed=steps.get("rename_observations_processor", {})
            .get("config", {})
            .get("rename_map", {}),
            state_in_prompt=state_in_prompt,
            pad_state=settings.pad_state,
            adapt_aloha=action_space.adapt_aloha,
            relative_actions=action_space.relative,
            default_prompt=settings.default_prompt or config.training_data.get("default_prompt"),
        )
        self._metadata = _policy_metadata(config, action_space.robot)

    @classmethod
    def estimate(cls, setup: Setup) -> Memory:
        cls(setup)  # so that what is missing is reported before any weight is downloaded
        return Memory()

    def facts(self) -> dict[str, Any]:
        return {"conventions": self._conventions._asdict(), "policy_metadata": self._metadata}

    @op()
    def tokenize(
        self, call: Call, pieces: list[str]
    ) -> Generator[Later[Any], list[int], list[int]]:
        return (yield offload(self._tokens, pieces))

    def _tokens(self, pieces: list[str]) -> list[int]:
        tokens = [_BOS, *(token for piece in pieces for token in self._encode(piece))]
        if len(tokens) > self._most_tokens:  # cutting it short would drop the end of the state
            raise RequestError(
                f"The prompt has {len(tokens)} tokens, over the limit of {self._most_tokens}.",
                "observation",
            )
        return tokens
