"""The voice model's listening: the task `transcribe`, and hearing the user in a conversation."""

from collections import Counter
from collections.abc import Generator
from typing import Any

import torch

from streamflow.chunk_policies import Gather
from streamflow.graph import Loop, Node, Stream, Turn, Visit, Walk
from streamflow.model import AudioKind, Kind, MessagesKind, Request, Task, TextKind

from ..common.conversation import Choices, Message, gather, read_messages
from ..common.params import check_language
from .doubts import spoken_length
from .listener import Attempt, AudioParts, Listener
from .params import TranscribeParams
from .passages import INPUT_RATE
from .vowels import gliding_vowels

_RETRY_TEMPERATURES = (0.4, 0.8)
_IN_CONVERSATION = {"hurried": True, "temperature": 0.0, "likely_language": None}

Heard = dict[str, Any]
"""One passage, as `Listener.judge` gives it."""
Hearing = Generator[Visit, dict[str, Any], list[Heard]]

listener = Node("listener", Listener)


@Walk
def transcribe(audio: Stream, attempt: Stream) -> dict[str, Stream]:
    def token(ids: Stream, context: Stream, heard: Stream) -> Turn:
        ids, context, word, stop = listener.decode(ids, context, heard, attempt.repeated())
        return Turn(carry=(ids, context, heard), emit=word, stop=stop)

    passages = listener.separate_languages(
        listener.divide(audio.chunked(Gather()), attempt.repeated())
    )
    prompt, heard, limit, guessed = listener.encode(passages, attempt.repeated())
    *_, words = Loop(token, limit=limit)(prompt, None, heard.buffered(1))
    return {"passages": listener.judge(words.chunked(Gather()), passages, limit, guessed)}


def _listen(audio: Any, attempt: Attempt) -> Hearing:
    passages = []
    for passage in (yield transcribe(audio=audio, attempt=attempt))["passages"]:
        if passage["doubt"]:
            passages += yield from _listen_again(
                passage, attempt | {"likely_language": passage["language"]}
            )
        else:
            passages.append(passage)
    return passages


def _listen_again(passage: Heard, attempt: Attempt) -> Hearing:
    """Each retry has shorter audio, or else a fuller window or a higher temperature, so there is an
    end to them.
    """
    doubt = passage["doubt"]
    samples = torch.tensor(doubt["samples"])
    if attempt["hurried"] and doubt["fault"] != "sparse":  # Whisper was trained on full windows
        return (yield from _listen(samples, attempt | {"hurried": False}))

    if doubt["parts"]:
        parts = []
        for part in doubt["parts"]:
            # They are many.
            parts += yield from _listen(torch.tensor(part), attempt | {"hurried": True})
        if doubt["fault"] == "overrun":
            return parts
        # With more context the whole is better written, so it stays if the parts bear it out.
        gained = spoken_length(_text(parts)) - spoken_length(passage["text"])
        difference = gained if doubt["fault"] == "sparse" else abs(gained)
        return parts if parts and difference >= doubt["margin"] else [passage]

    hotter = [
        temperature for temperature in _RETRY_TEMPERATURES if temperature > attempt["temperature"]
    ]
    if doubt["fault"] == "overrun" and hotter:
        return (yield from _listen(samples, attempt | {"temperature": hotter[0]}))
    return [passage]


def _text(passages: list[Heard]) -> str:
    return "".join(passage["text"] for passage in passages).strip()


def hear_messages(request: Request) -> Generator[Visit, dict[str, Any], list[Message]]:
    """The request's messages, with words in place of recordings.

    Empty if the last is a recording with no words.
    """
    messages = yield from read_messages(request, lambda samples: samples)
    written = []
    for message in messages:
        parts = []
        transcripts = []
        for part in message["content"]:
            if not isinstance(part, str):
                check_language(request)
                transcripts.append(_text((yield from _listen(part, _IN_CONVERSATION))))
                part = f" {transcripts[-1]} "
            parts.append(part)
        written.append(message | {"content": ["".join(parts).strip()] if transcripts else parts})
    if transcripts:  # those of the last message
        request.emit("transcript", " ".join(transcripts))
    if transcripts and written[-1]["content"] == [""]:
        return []
    return written


def _transcribe_task(request: Request) -> Choices:
    check_language(request)
    params = request.params
    attempt = {
        "hurried": params.hurried,
        "temperature": params.temperature or 0.0,
        "likely_language": params.likely_language,
    }
    passages = yield from _listen(request.input("audio"), attempt)
    if passages:
        request.emit("language", _main_language(passages))
    request.emit("transcript", _text(passages))
    if params.logprobs is not None:
        request.emit("logprobs", [odds for passage in passages for odds in passage["odds"]])


def _main_language(passages: list[Heard]) -> str:
    lengths: Counter[str] = Counter()
    for passage in passages:
        lengths[passage["language"]] += spoken_length(passage["text"])
    return lengths.most_common(1)[0][0]


HEARING_WALKS = (gather, transcribe)
"""Those that `hear_messages` may choose."""
PROMPTS = {"messages": MessagesKind(AudioParts), "text": TextKind(), "audio": AudioKind(INPUT_RATE)}
"""The inputs that it reads."""

TRANSCRIBE = Task(
    choose=_transcribe_task,
    walks=(transcribe,),
    params=TranscribeParams,
    inputs={"audio": AudioKind(INPUT_RATE)},
    outputs={"transcript": TextKind(), "language": Kind(), "logprobs": Kind()},
    examples=[(lambda facts: {"audio": gliding_vowels()}, {})],
)
