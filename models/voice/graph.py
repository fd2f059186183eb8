"""The voice model's nodes, Walks and tasks."""

from collections.abc import Callable

from streamflow.checkpoints import TransformersFolder
from streamflow.graph import Node, Stream, Walk
from streamflow.model import AudioKind, Kind, Model, Request, Task, TextKind

from ..common.conversation import REPLY_OUTPUTS, Choices, read_aloud, write_reply
from ..common.examples import QUESTION, SHORT_REPLY
from ..common.params import check_voice
from ..common.reading import Passages, Pieces
from .code2wav import OUTPUT_RATE, Code2Wav
from .params import ConverseParams, ReplyParams, SpeakParams
from .piper_voice import PiperVoices
from .talker import Talker
from .thinker import Thinker
from .transcription import PROMPTS, TRANSCRIBE, TRANSCRIPTION_WALKS, transcribe_messages

thinker = Node("thinker", Thinker)
talker = Node("talker", Talker)
code2wav = Node("code2wav", Code2Wav)


def _reply(messages: Stream) -> dict[str, Stream]:
    return write_reply(thinker, *thinker.prompt(messages)).outputs


def _speech(text: Stream, clauses: Callable[[Talker], Passages]) -> tuple[Stream, Stream]:
    """Returns the audio, and a mark at the end of each utterance."""
    plain = talker.unmark(text.flattened().chunked(Pieces()))
    phonemes, ends = talker.pronounce(plain.flattened().chunked(clauses))
    utterances = talker.pace(phonemes)

    flow_windows = utterances.buffered(2).split().chunked(Talker.windows)
    frames = talker.flow(flow_windows).buffered(2)

    vocoder_windows = frames.flattened().chunked(Code2Wav.windows)
    audio = code2wav.decode(vocoder_windows, talker.peak(phonemes).repeated())
    return audio, talker.time(ends, utterances)


@Walk
def chat(messages: Stream) -> dict[str, Stream]:
    return _reply(messages)


@Walk
def speak(text: Stream) -> dict[str, Stream]:
    audio, marks = _speech(text, Talker.clauses)
    return {"audio": audio, "utterances": marks}


@Walk
def converse(messages: Stream) -> dict[str, Stream]:
    reply = _reply(messages)
    audio, marks = _speech(reply["text"], Talker.hurried_clauses)
    return reply | {"audio": audio, "marks": marks}


def _answer(request: Request, walk: Walk) -> Choices:
    messages = yield from transcribe_messages(request)
    if messages:
        yield walk(messages=messages)


def _chat_task(request: Request) -> Choices:
    yield from _answer(request, chat)


def _speak_task(request: Request) -> Choices:
    yield from read_aloud(request, speak)


def _converse_task(request: Request) -> Choices:
    check_voice(request)
    yield from _answer(request, converse)


TEXT = TextKind()
SPOKEN = AudioKind(OUTPUT_RATE)

MODEL = Model(
    checkpoints={
        "llm": TransformersFolder(),
        "whisper": TransformersFolder(),
        "piper": PiperVoices(),
    },
    tasks={
        "transcribe": TRANSCRIBE,
        "chat": Task(
            choose=_chat_task,
            walks=(*TRANSCRIPTION_WALKS, chat),
            params=ReplyParams,
            inputs=PROMPTS,
            outputs={"transcript": TEXT, **REPLY_OUTPUTS},
            examples=[({"text": QUESTION}, SHORT_REPLY)],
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
            walks=(*TRANSCRIPTION_WALKS, converse),
            params=ConverseParams,
            inputs=PROMPTS,
            outputs={"transcript": TEXT, **REPLY_OUTPUTS, "audio": SPOKEN, "marks": Kind()},
            examples=[({"text": QUESTION}, SHORT_REPLY)],
        ),
    },
)
