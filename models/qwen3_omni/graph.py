"""Qwen3-Omni's nodes, Walks and tasks."""

from typing import Any

from streamflow.checkpoints import TransformersFolder
from streamflow.chunk_policies import Clauses, Fixed
from streamflow.graph import Keep, Loop, Node, Stream, Turn, Walk
from streamflow.model import AudioKind, Kind, MessagesKind, Model, Request, Task, TextKind

from ..common.conversation import Choices, gather, read_aloud, read_messages, write_reply
from ..common.params import ChatParams, check_voice
from .audio_encoder import AudioEncoder
from .checkpoint import CHECKPOINT
from .code2wav import OUTPUT_RATE, Code2Wav
from .media import HEARD, MediaReader, audio_media
from .params import ConverseParams, SpeakParams
from .talker import Talker
from .thinker import Thinker
from .vision_encoder import VisionEncoder

audio_encoder = Node("audio_encoder", AudioEncoder)
vision_encoder = Node("vision_encoder", VisionEncoder)
thinker = Node("thinker", Thinker)
talker = Node("talker", Talker)
code2wav = Node("code2wav", Code2Wav)

_TEXT_LEAD = 1024
"""How many tokens the Thinker may write ahead of the Talker."""


def _speech(briefs: Stream, tokens: Stream | None) -> tuple[Stream, Stream]:
    """An utterance for each brief: the Talker's last state in each, and all their audio."""

    def frame(state: Stream) -> Turn:
        state, codes, ended = talker.frame(state, tokens)
        return Turn(carry=state, emit=codes, stop=ended)

    last, frames = Loop(frame)(talker.begin(briefs).buffered(1))
    return last, code2wav.decode(frames.chunked(Code2Wav.chunks))


@Walk
def hear(media: Stream) -> dict[str, Keep]:
    return {"rows": Keep(audio_encoder.encode(media))}


@Walk
def see(media: Stream) -> dict[str, Keep]:
    return {"rows": Keep(vision_encoder.encode(media))}


@Walk
def chat(messages: Stream, heard: Stream, seen: Stream) -> dict[str, Stream]:
    prompt, limit, _ = thinker.prompt(messages, heard, seen)
    reply = write_reply(thinker, prompt, limit)
    return {"text": reply.text, "usage": reply.usage}


@Walk
def converse(messages: Stream, heard: Stream, seen: Stream) -> dict[str, Stream]:
    prompt, limit, user_turns = thinker.prompt(messages, heard, seen)
    reply = write_reply(thinker, prompt, limit)
    tokens = thinker.dictate(reply.tokens, limit.repeated()).buffered(_TEXT_LEAD)
    last, audio = _speech(thinker.brief(user_turns, reply.contexts), tokens.chunked(Fixed(1, endless=True)))
    return {"text": reply.text, "audio": audio, "usage": talker.account(reply.usage, last)}


@Walk
def speak(text: Stream) -> dict[str, Stream]:
    last, audio = _speech(talker.read(text.flattened().chunked(Clauses(shortest=200))), None)
    return {"audio": audio, "utterances": talker.tally(last)}


def _answer(request: Request, walk: Walk) -> Choices:
    messages = yield from read_messages(request, audio_media)
    media = [part for message in messages for part in message["content"] if not isinstance(part, str)]
    rows: dict[str, Any] = {}
    for name, encode, field in (("heard", hear, "samples"), ("seen", see, "frames")):
        data = {part["key"]: part.pop(field) for part in media if field in part}
        rows[name] = (yield encode(media=data))["rows"] if data else {}
    yield walk(messages=messages, **rows)


def _chat_task(request: Request) -> Choices:
    yield from _answer(request, chat)


def _converse_task(request: Request) -> Choices:
    check_voice(request)
    yield from _answer(request, converse)


def _speak_task(request: Request) -> Choices:
    yield from read_aloud(request, speak)


TEXT, SPOKEN = TextKind(), AudioKind(OUTPUT_RATE)
PROMPTS = {"messages": MessagesKind(MediaReader), "text": TEXT, "audio": HEARD}

MODEL = Model(
    checkpoints={CHECKPOINT: TransformersFolder()},
    published_bytes={
        "Qwen/Qwen3-Omni-30B-A3B-Instruct": {
            "audio_encoder": 1_295_000_000,
            "vision_encoder": 1_077_000_000,
            "thinker": 61_065_000_000,
            "talker": 7_272_000_000,
            "code2wav": 432_000_000,
        }
    },
    tasks={
        "chat": Task(
            choose=_chat_task,
            walks=(gather, hear, see, chat),
            params=ChatParams,
            inputs=PROMPTS,
            outputs={"text": TEXT, "usage": Kind()},
        ),
        "converse": Task(
            choose=_converse_task,
            walks=(gather, hear, see, converse),
            params=ConverseParams,
            inputs=PROMPTS,
            outputs={"text": TEXT, "audio": SPOKEN, "usage": Kind()},
        ),
        "speak": Task(
            choose=_speak_task,
            walks=(speak,),
            params=SpeakParams,
            inputs={"text": TEXT},
            outputs={"audio": SPOKEN},
        ),
    },
)
