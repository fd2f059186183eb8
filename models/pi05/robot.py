"""The node that knows a checkpoint's conventions: its statistics, cameras and tokenizer.

It has no weights.
"""

import json
from collections.abc import Callable, Generator, Iterable
from typing import Any

from streamflow import CheckpointError, RequestError
from streamflow.engines import Later, offload
from streamflow.graph import op
from streamflow.model import Call, Component, Memory, Setup

from .action_space import read_action_space
from .checkpoint import CHECKPOINT, Config
from .observations import ALOHA_RESET_POSE, Conventions
from .settings import RobotSettings
from .statistics import Statistics, lerobot_steps, read_statistics
from .tokenizer import find_tokenizer, load_encoder

_BOS = 2
_DEFAULT_CAMERAS = [
    "observation.images.base_0_rgb",
    "observation.images.left_wrist_0_rgb",
    "observation.images.right_wrist_0_rgb",
]


def _conventions(
    config: Config,
    statistics: Statistics,
    settings: RobotSettings,
    steps: dict[str, dict[str, Any]],
) -> Conventions:
    """`steps` are those of lerobot's preprocessor."""
    action_space = read_action_space(config, statistics, settings)
    state_in_prompt = settings.state_in_prompt
    if state_in_prompt is None:
        state_in_prompt = config.keys.get("discrete_state_input")
    # Only lerobot's config has the key `type`.
    is_openpi = config.is_openpi or (bool(statistics.asset) and "type" not in config.keys)
    features = config.keys.get("input_features", {})
    cameras = [key for key, feature in features.items() if feature.get("type") == "VISUAL"]
    renaming = steps.get("rename_observations_processor", {}).get("config", {})
    return Conventions(
        robot=action_space.robot,
        is_openpi=is_openpi,
        state=statistics.state,
        action=statistics.action,
        cameras=cameras or _DEFAULT_CAMERAS,
        renamed=renaming.get("rename_map", {}),
        state_in_prompt=state_in_prompt,
        pad_state=settings.pad_state,
        adapt_aloha=action_space.adapt_aloha,
        relative_actions=action_space.relative,
        default_prompt=settings.default_prompt or config.training_data.get("default_prompt"),
    )


def _policy_metadata(config: Config, robot: str | None) -> Any:
    """Returns the metadata that openpi's server sends to a new client.

    ALOHA's client moves its arms to the `reset_pose`.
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
        steps = lerobot_steps(config.folder, "pre")
        lerobot_steps(config.folder, "post")  # refuses steps that are not supported

        self._encode: Callable[[str], Iterable[int]]
        if setup.random_weights:
            statistics = Statistics(None, None)
            self._encode = str.encode
        else:
            statistics = read_statistics(config.folder, settings.statistics)
            self._encode = load_encoder(find_tokenizer(config.folder, settings.tokenizer))

        keys = config.keys
        self._max_tokens = keys.get("tokenizer_max_length") or keys.get("max_token_len") or 200
        self._conventions = _conventions(config, statistics, settings, steps)
        self._metadata = _policy_metadata(config, self._conventions.robot)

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
        if len(tokens) > self._max_tokens:  # cutting it short would drop the end of the state
            raise RequestError(
                f"The prompt has {len(tokens)} tokens, over the limit of {self._max_tokens}.",
                "observation",
            )
        return tokens
