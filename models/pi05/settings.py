"""The robot node's settings, which override what a checkpoint records."""

from typing import Literal

from pydantic import Field, NonNegativeInt

from streamflow.model import NodeSettings

from .observations import MAX_TASK_LENGTH


class RobotSettings(NodeSettings):
    statistics: str | None = None
    tokenizer: str | None = None
    robot: Literal["droid", "libero", "aloha", "lerobot"] | None = None
    state_in_prompt: bool | None = None
    pad_state: bool = False
    adapt_aloha: bool | None = None
    relative_actions: tuple[NonNegativeInt, ...] | None = None
    default_prompt: str | None = Field(None, max_length=MAX_TASK_LENGTH, pattern=r"\S")
