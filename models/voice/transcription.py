"""The voice model's listening: the task `transcribe`, and hearing the user in a conversation."""

from collections.abc import Generator
from typing import Any

from streamflow.chunk_policies import Gather
from streamflow.graph import Loop, Node, Stream, Turn, Visit, Walk
from streamflow.model import AudioKind, Kind, MessagesKind, Request, Task, TextKind

from ..common.conversation import Choices, Message, gather, read_messages
from ..common.examples import WHISTLE
from ..common.params import check_language
from .listener import INPUT_RATE, AudioParts, Listener
from .params import TranscribeParams

listener = Node("listener", Listener)


@Walk
def transcribe(audio: Stream, hurried: Stream) -> dict[str, Stream]:
    def token(ids: Stream, context: Stream, heard: Stream) -> Turn:
        ids, context, word, stop = listener.decode(ids, context, heard)
        return Turn(carry=(ids, context, heard), emit=word, stop=stop)

    passages = listener.divide(audio.chunked(Gather()))
    prompt, heard, limit, language = listener.encode(passages, hurried.repeated())
    *_, words = Loop(token, limit=limit)(prompt, None, heard.buffered(1))
    passage, odds, garbled = listener.spell(words.chunked(Gather()), limit)
    return {"passages": passage, "odds": odds, "languages": language, "garbled": garbled}


def _listen(request: Request, audio: Any, hurried: bool) -> Generator[Visit, dict[str, Any], dict[str, Any]]:
    check_language(request)
    heard = yield transcribe(audio=audio, hurried=hurried)
    if hurried and any(heard["garbled"]):  # Whisper was trained on full windows, and a short one can make it loop
        heard = yield transcribe(audio=audio, hurried=False)
    return heard | {"text": "".join(heard["passages"]).strip()}


def hear_messages(request: Request) -> Generator[Visit, dict[str, Any], list[Message]]:
    """The request's messages, with words in place of recordings. Empty if the last is a recording with no words."""
    messages = yield from read_messages(request, lambda samples: samples)
    written = []
    for message in messages:
        parts, transcripts = [], []
        for part in message["content"]:
            if not isinstance(part, str):
                transcripts.append((yield from _listen(request, part, hurried=True))["text"])
                part = f" {transcripts[-1]} "
            parts.append(part)
        written.append(message | {"content": ["".join(parts).strip()] if transcripts else parts})
    if transcripts:  # those of the last message
        request.emit("transcript", " ".join(transcripts))
    if transcripts and written[-1]["content"] == [""]:
        return []
    return written


def _transcribe_task(request: Request) -> Choices:
    heard = yield from _listen(request, request.input("audio"), request.params.hurried)
    if heard["languages"]:
        request.emit("language", heard["languages"][0])
    request.emit("transcript", heard["text"])
    if request.params.logprobs is not None:
        request.emit("logprobs", [odds for passage in heard["odds"] for odds in passage])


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
    examples=[({"audio": WHISTLE}, {})],
)
