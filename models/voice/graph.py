"""The voice model's nodes, Walks and tasks."""

from collections.abc import Generator
from typing import Any

from streamflow.checkpoints import TransformersFolder
from streamflow.chunk_policies import Gather
from streamflow.graph import Loop, Node, Stream, Turn, Visit, Walk
from streamflow.model import AudioKind, Kind, MessagesKind, Model, Request, Task, TextKind

from ..common.conversation import WRITTEN, Choices, gather, read_aloud, read_messages, write_reply
from ..common.examples import BRIEFLY, QUESTION, WHISTLE
from ..common.params import check_language, check_voice
from .code2wav import OUTPUT_RATE, Code2Wav
from .listener import INPUT_RATE, AudioParts, Listener
from .params import ConverseParams, ReplyParams, SpeakParams, TranscribeParams
from .piper_voice import PiperVoices
from .talker import Talker
from .thinker import Thinker

listener = Node("listener", Listener)
thinker = Node("thinker", Thinker)
talker = Node("talker", Talker)
code2wav = Node("code2wav", Code2Wav)


def _reply(messages: Stream) -> dict[str, Stream]:
    return write_reply(thinker, *thinker.prompt(messages)).outputs


def _speech(clauses: Stream) -> tuple[Stream, Stream]:
    """The audio, and a mark at the end of each utterance."""
    phonemes, ends = talker.pronounce(clauses)
    utterances = talker.pace(phonemes)
    frames = talker.flow(utterances.buffered(2).split().chunked(Talker.windows)).buffered(2)
    return code2wav.decode(frames.flattened().chunked(Code2Wav.windows)), talker.time(ends, utterances)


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


@Walk
def chat(messages: Stream) -> dict[str, Stream]:
    return _reply(messages)


@Walk
def speak(text: Stream) -> dict[str, Stream]:
    audio, marks = _speech(text.flattened().chunked(Talker.clauses))
    return {"audio": audio, "utterances": marks}


@Walk
def converse(messages: Stream) -> dict[str, Stream]:
    reply = _reply(messages)
    audio, marks = _speech(reply["text"].flattened().chunked(Talker.hurried_clauses))
    return reply | {"audio": audio, "marks": marks}


def _listen(request: Request, audio: Any, hurried: bool) -> Generator[Visit, dict[str, Any], dict[str, Any]]:
    check_language(request)
    heard = yield transcribe(audio=audio, hurried=hurried)
    if hurried and any(heard["garbled"]):  # Whisper was trained on full windows, and a short one can make it loop
        heard = yield transcribe(audio=audio, hurried=False)
    return heard | {"text": "".join(heard["passages"]).strip()}


def _answer(request: Request, walk: Walk) -> Choices:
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
    if not transcripts or written[-1]["content"] != [""]:
        yield walk(messages=written)


def _transcribe_task(request: Request) -> Choices:
    heard = yield from _listen(request, request.input("audio"), request.params.hurried)
    if heard["languages"]:
        request.emit("language", heard["languages"][0])
    request.emit("transcript", heard["text"])
    if request.params.logprobs is not None:
        request.emit("logprobs", [odds for passage in heard["odds"] for odds in passage])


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
            outputs={"transcript": TEXT, "language": Kind(), "logprobs": Kind()},
            examples=[({"audio": WHISTLE}, {})],
        ),
        "chat": Task(
            choose=_chat_task,
            walks=(gather, transcribe, chat),
            params=ReplyParams,
            inputs=PROMPTS,
            outputs={"transcript": TEXT, **WRITTEN},
            examples=[({"text": QUESTION}, BRIEFLY)],
        ),
        "speak": Task(
            choose=_speak_task,
            walks=(speak,),
            params=SpeakParams,
            inputs={"text": TEXT},
            outputs={"audio": SPOKEN},
            examples=[({"text": QUESTION}, {})],
        ),
        "converse": Task(
            choose=_converse_task,
            walks=(gather, transcribe, converse),
            params=ConverseParams,
            inputs=PROMPTS,
            outputs={"transcript": TEXT, **WRITTEN, "audio": SPOKEN, "marks": Kind()},
            examples=[({"text": QUESTION}, BRIEFLY)],
        ),
    },
)
