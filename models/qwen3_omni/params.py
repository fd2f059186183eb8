"""What a request for Qwen3-Omni's speech may set."""

from typing import Annotated

from pydantic import Field, StringConstraints, field_validator

from streamflow.model import Params

from ..common.params import ChatParams


class VoiceParams(Params):
    voice: Annotated[str, StringConstraints(to_lower=True)] | None = None


class SpeakParams(VoiceParams):
    instructions: str | None = Field(None, max_length=4096)
    speed: float = 1.0

    @field_validator("speed")
    @classmethod
    def _is_natural(cls, speed: float) -> float:
        if speed != 1:
            raise ValueError("This model speaks at one speed; leave it out.")
        return speed


class ConverseParams(ChatParams, VoiceParams):
    pass
