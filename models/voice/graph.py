"""The voice model's nodes, Walks and tasks."""

from collections.abc import Generator
from typing import Any

from streamflow import RequestError
from streamflow.checkpoints import TransformersFolder
from streamflow.chunk_policies import Gather
from streamflow.graph import Loop, Node, Stream, Turn, Visit, Walk
from streamflow.model import AudioKind, Kind, Model, Request, Task, TextKind

from .code2wav import OUTPUT_RATE, Code2Wav
from .listener import INPUT_RATE, Listener
from .params import ChatParams, ConverseParams, SpeakParams, TranscribeParams, check_language, check_voice
from .piper_voice import PiperVoices
from .talker import Talker
from .thinker import Thinker

listener = Node("listener", Listener)
thinker = Node("thinker", Thinker)
talker = Node("talker", Talker)
code2wav = Node("code2wav", Code2Wav)


def _reply(message: Stream) -> dict[str, Stream]:
    def token(ids: Stream, context: Stream) -> Turn:
        ids, context, word, stop = thinker.think(ids, context)
        return Turn(carry=(ids, context), emit=word, stop=stop)

    prompt, limit = thinker.prompt(message.chunked(Gather()))
    last, context, words = Loop(token, limit=limit)(prompt, None)
    return {"text": thinker.spell(words), "usage": thinker.count(words.chunked(Gather()), prompt, last, context)}


def _speech(clauses: Stream) -> Stream:
    utterances = talker.pace(clauses).buffered(2)
    frames = talker.flow(utterances.split().chunked(Talker.windows)).buffered(2)
    return code2wav.decode(frames.flattened().chunked(Code2Wav.windows))


@Walk
def transcribe(audio: Stream, hurried: Stream) -> dict[str, Stream]:
    def token(ids: Stream, context: Stream, heard: Stream) -> Turn:
        ids, context, word, stop = listener.decode(ids, context, heard)
        return Turn(carry=(ids, context, heard), emit=word, stop=stop)

    passages = listener.divide(audio.chunked(Gather()))
    prompt, heard, limit = listener.encode(passages, hurried.repeated())
    *_, words = Loop(token, limit=limit)(prompt, None, heard.buffered(1))
    passage, garbled = listener.spell(words.chunked(Gather()), limit)
    return {"passages": passage, "garbled": garbled}


@Walk
def chat(message: Stream) -> dict[str, Stream]:
    return _reply(message)


@Walk
def speak(text: Stream) -> dict[str, Stream]:
    phonemes = talker.pronounce(text.flattened().chunked(Talker.clauses))
    return {"audio": _speech(phonemes), "utterances": talker.tally(phonemes)}


@Walk
def converse(message: Stream) -> dict[str, Stream]:
    reply = _reply(message)
    return reply | {"audio": _speech(talker.pronounce(reply["text"].flattened().chunked(Talker.hurried_clauses)))}


Choices = Generator[Visit, dict[str, Any], None]


def _listen(request: Request, hurried: bool) -> Generator[Visit, dict[str, Any], str]:
    check_language(request)
    heard = yield transcribe(audio=request.input("audio"), hurried=hurried)
    if hurried and any(heard["garbled"]):  # Whisper was trained on full windows, and a short one can make it loop
        heard = yield transcribe(audio=request.input("audio"), hurried=False)
    transcript = "".join(heard["passages"]).strip()
    request.emit("transcript", transcript)
    return transcript


def _transcribe_task(request: Request) -> Choices:
    yield from _listen(request, hurried=False)


def _chat_task(request: Request) -> Choices:
    yield chat(message=request.input("text"))


def _speak_task(request: Request) -> Choices:
    check_voice(request)
    spoken = yield speak(text=request.input("text"))
    if not spoken["utterances"]:
        raise RequestError("The text has nothing that can be pronounced.", "text")


def _converse_task(request: Request) -> Choices:
    check_voice(request)
    if len(request.inputs) != 1:
        raise RequestError("Give either the input 'audio' or the input 'text'.")
    if "text" in request.inputs:
        yield converse(message=request.input("text"))
    elif transcript := (yield from _listen(request, hurried=True)):
        yield converse(message=transcript)


TEXT, HEARD, SPOKEN = TextKind(), AudioKind(INPUT_RATE), AudioKind(OUTPUT_RATE)

MODEL = Model(
    checkpoints={"llm": TransformersFolder(), "whisper": TransformersFolder(), "piper": PiperVoices()},
    tasks={
        "transcribe": Task(
            choose=_transcribe_task,
            walks=(transcribe,),
            params=TranscribeParams,
            inputs={"audio": HEARD},
            outputs={"transcript": TEXT},
        ),
        "chat": Task(
            choose=_chat_task,
            walks=(chat,),
            params=ChatParams,
            inputs={"text": TEXT},
            outputs={"text": TEXT, "usage": Kind()},
        ),
        "speak": Task(
            choose=_speak_task,
            walks=(speak,),
            params=SpeakParams,
            inputs={"text": TEXT},
            outputs={"audio": SPOKEN},
        ),
        "converse": Task(
            choose=_converse_task,
            walks=(transcribe, converse),
            params=ConverseParams,
            inputs={"audio": HEARD, "text": TEXT},
            outputs={"transcript": TEXT, "text": TEXT, "audio": SPOKEN, "usage": Kind()},
        ),
    },
)
