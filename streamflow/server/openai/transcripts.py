"""Having the model transcribe one passage."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ...errors import RequestError
from ...media.audio import Audio
from ...partitions.frontend.request_state import StepCallback
from ..served import ServedModel


@dataclass
class Transcript:
    text: str = ""
    language: str | None = None
    logprobs: list[dict[str, Any]] = field(default_factory=list)

    def token_logprobs(self) -> list[dict[str, Any]]:
        return [
            {name: each[name] for name in ("token", "bytes", "logprob")} for each in self.logprobs
        ]


def hint_params(served: ServedModel, hints: Any) -> dict[str, Any]:
    """From OpenAI's `language`, `languages`, `prompt` and `keywords`."""
    languages = {
        code.lower().partition("-")[0] for code in (hints.language, *hints.languages) if code
    }
    if len(languages) > 1:
        raise RequestError("Give one language, or none to have it detected.", "languages")
    prompt = " ".join(filter(None, (", ".join(hints.keywords), hints.prompt)))
    params = {"language": next(iter(languages), None), "prompt": prompt}
    served.validate_params("transcribe", params)
    return params


async def transcribe(
    served: ServedModel,
    audio: Audio,
    params: Mapping[str, Any],
    hurried: bool,
    on_step: StepCallback | None = None,
) -> Transcript:
    """If `hurried`, a model that can give up a little accuracy for speed does so."""
    transcript = Transcript(language=params.get("language"))
    params = (
        {**params, "hurried": True}
        if hurried and served.has_param("transcribe", "hurried")
        else params
    )
    async with served.request("transcribe", params, {"audio": audio}, on_step) as session:
        async for name, value in session:
            if name == "transcript":
                transcript.text += value
            elif name == "language":
                transcript.language = value
            elif name == "logprobs":
                transcript.logprobs += value
    transcript.text = transcript.text.strip()
    return transcript
