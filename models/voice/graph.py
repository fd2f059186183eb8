"""The voice model's nodes, Walks and tasks."""

from collections.abc import Generator
from typing import Any

from streamflow.checkpoints import TransformersFolder
from streamflow.chunk_policies import Gather
from streamflow.graph import Loop, Node, Stream, Turn, Visit, Walk
from streamflow.model import AudioKind, Kind, MessagesKind, Model, Request, Task, TextKind

from ..common.conversation import Choices, gather, read_aloud, read_messages, write_reply
from ..common.params import check_voice
from .code2wav import OUTPUT_RATE, Code2Wav
from .listener import INPUT_RATE, AudioParts, Listener
from .params import ConverseParams, ReplyParams, SpeakParams, TranscribeParams, check_language
from .piper_voice import PiperVoices
from .talker import Talker
from .thinker import Thinker

listener = Node("listener", Listener)
thinker = Node("thinker", Thinker)
talker = Node("talker", Talker)
code2wav = Node("code2wav", Code2Wav)


def _reply(messages: Stream) -> dict[str, Stream]:
    reply = write_reply(thinker, *thinker.prompt(messages))
    return {"text": reply.text, "usage": reply.usage}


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
def chat(messages: Stream) -> dict[str, Stream]:
    return _reply(messages)


@Walk
def speak(text: Stream) -> dict[str, Stream]:
    phonemes = talker.pronounce(text.flattened().chunked(Talker.clauses))
    return {"audio": _speech(phonemes), "utterances": talker.tally(phonemes)}


@Walk
def converse(messages: Stream) -> dict[str, Stream]:
    reply = _reply(messages)
    return reply | {"audio": _speech(talker.pronounce(reply["text"].flattened().chunked(Talker.hurried_clauses)))}


def _listen(request: Request, audio: Any, hurried: bool) -> Generator[Visit, dict[str, Any], str]:
    check_language(request)
    heard = yield transcribe(audio=audio, hurried=hurried)
    if hurried and any(heard["garbled"]):  # Whisper was trained on full windows, and a short one can make it loop
        heard = yield transcribe(audio=audio, hurried=False)
    return "".join(heard["passages"]).strip()


def _answer(request: Request, walk: Walk) -> Choices:
    messages = yield from read_messages(request, lambda samples: samples)
    written = []
    for message in messages:
        parts, transcripts = [], []
        for part in message["content"]:
            if not isinstance(part, str):
                transcripts.append((yield from _listen(request, part, hurried=True)))
                part = f" {transcripts[-1]} "
            parts.append(part)
        written.append(message | {"content": ["".join(parts).strip()] if transcripts else parts})
    if transcripts:  # those of the last message
        request.emit("transcript", " ".join(transcripts))
    if not transcripts or written[-1]["content"] != [""]:
        yield walk(messages=written)


def _transcribe_task(request: Request) -> Choices:
    request.emit("transcript", (yield from _listen(request, request.input("audio"), hurried=False)))


def _chat_task(request: Request) -> Choices:
    yield from _answer(request, chat)


def _speak_task(request: Request) -> Choices:
    yield from read_aloud(request, speak)


def _converse_task(request: Request) -> Choices:
    check_voice(request)
    yield from _answer(request, converse)


TEXT, HEARD, SPOKEN = TextKind(), AudioKind(INPUT_RATE), AudioKind(OUTPUT_RATE)
PROMPTS = {"messages": MessagesKind(AudioParts), "text": TEXT, "audio": HEARD}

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
            walks=(gather, transcribe, chat),
            params=ReplyParams,
            inputs=PROMPTS,
            outputs={"transcript": TEXT, "text": TEXT, "usage": Kind()},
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
            walks=(gather, transcribe, converse),
            params=ConverseParams,
            inputs=PROMPTS,
            outputs={"transcript": TEXT, "text": TEXT, "audio": SPOKEN, "usage": Kind()},
        ),
    },
)
