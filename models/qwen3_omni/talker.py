"""The node that turns a reply's tokens into frames of codes, one token a frame."""

from collections.abc import Generator, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from pydantic import Field
from torch import Tensor

from streamflow import RequestError
from streamflow.checkpoints import read_json
from streamflow.chunk_policies import Chunk
from streamflow.engines import Extended, Job, KVContext, Later, Sampling, remember
from streamflow.graph import Items, op
from streamflow.model import OPENAI_VOICES, Call, Component, Dtype, EngineSettings, Memory, Setup

from ..common.reading import strip_markup
from .checkpoint import CHECKPOINT, folder_of, load_part, load_template, omni_config
from .positions import counting, following
from .prompt import Prompt
from .speech_model import NO_TEXT, SpeechModel

_DEFAULT_VOICE = "ethan"
_READ_ALOUD = "Read the text aloud."
_PUBLISHED = {
    "max_new_tokens": 4096,
    "temperature": 0.9,
    "top_k": 50,
    "top_p": 1.0,
    "repetition_penalty": 1.05,
}
_PREDICTOR_TOP_K = 50
_PREDICTOR_TOP_P = 0.8
# No speech is this slow. It ends a Talker that has failed to stop.
_SPARE_FRAMES = 250
_MAX_FRAMES_PER_TOKEN = 25


class TalkerSettings(EngineSettings):
    """What is None comes from the checkpoint's generation_config.json."""

    dtype: Dtype = "checkpoint"
    kv_cache_tokens: int = Field(65536, ge=32)
    max_new_tokens: int | None = Field(None, ge=2)
    temperature: float | None = Field(None, ge=0, le=2)
    top_k: int | None = Field(None, ge=0, lt=2**31)
    top_p: float | None = Field(None, gt=0, le=1)
    repetition_penalty: float | None = Field(None, ge=0.1, le=10)


class _Utterance(NamedTuple):
    """The loop's carried value.

    `words`, `keys`, `sound` and `positions` are the next step's rows, but for one word.
    """

    words: list[int]
    keys: list[Any] | None
    sound: Tensor
    positions: Any
    unspoken: list[int]
    most_steps: int
    context: KVContext | None = None
    tokens: int = 0
    steps: int = 0
    first_codes: Sequence[Any] = ()
    """Those that have been sampled. The last is the latest step's, as a `Later`."""


class Talker(Component):
    Settings = TalkerSettings
    checkpoints = (CHECKPOINT,)
    shardable = True

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._config = config = omni_config(setup, speech=True)
        self._template = load_template(setup, config)
        stored = read_json(folder_of(setup) / "generation_config.json")
        self._rules = {
            name: stored.get(f"talker_{name}", value) for name, value in _PUBLISHED.items()
        }
        self._rules |= setup.settings.model_dump(include=set(_PUBLISHED), exclude_none=True)
        voices = {name.lower(): code for name, code in config.talker_config.speaker_id.items()}
        self._default_voice = voices.get(_DEFAULT_VOICE, next(iter(voices.values())))
        self._voices = voices | dict.fromkeys(OPENAI_VOICES, self._default_voice) | voices
        self._model = load_part(setup, "talker", SpeechModel)
        self.engine = setup.autoregressive_engine(self._model, self._model.kv_shape)
        self._device = setup.device
        self._dtype = setup.dtype

    @classmethod
    def estimate(cls, setup: Setup) -> Memory:
        return setup.memory(load_part(setup, "talker", SpeechModel).kv_shape)

    def facts(self) -> dict[str, Any]:
        return {"voices": list(self._voices)}

    def warm_up(self) -> Iterator[Job]:
        for count in (24, 1):
            rows = {
                "words": [0] * count,
                "sound": self._silence(count),
                "positions": counting(count).float(),
            }
            yield self.engine.extend(
                None, rows, sampling=self._sampling(0, greedy=False, penalised=())
            )

    @op()
    def unmark(self, call: Call, piece: Chunk) -> Generator[Any, Any, Items]:
        return (yield from strip_markup(call, piece))

    @op()
    def read(self, call: Call, passage: tuple[str, int]) -> dict[str, Any] | Items:
        """A brief for a given text.

        The Talker sees only a text's embeddings, so no Thinker has to repeat it.
        """
        text = passage[0].strip()
        if not any(map(str.isalnum, text)):
            return Items()
        messages = [{"role": "user", "content": [call.params.instructions or _READ_ALOUD]}]
        turns = Prompt(self._config, self._template.encode(messages), {}, {}).user_turns()
        return turns | {"text": self._template.plain(text)}

    @op()
    def begin(self, call: Call, brief: dict[str, Any]) -> _Utterance:
        config = self._config
        talker = self._config.talker_config
        voice = self._voices.get(call.params.voice, self._default_voice)
        opening = [
            talker.codec_nothink_id,
            talker.codec_think_bos_id,
            talker.codec_think_eos_id,
            voice,
        ]
        opening += [talker.codec_pad_id, talker.codec_bos_id]
        header = [*brief["header"], *[config.tts_pad_token_id] * 4, config.tts_bos_token_id]
        is_media = brief["is_media"]
        user_rows = len(brief["ids"])
        count = user_rows + len(header) + 1
        if count + 1 >= self.settings.kv_cache_tokens:
            cache = self.settings.kv_cache_tokens
            raise RequestError(
                f"The user's turns have {user_rows} tokens, too many for the Talker's {cache}."
            )

        sound = self._silence(count)
        sound[-len(opening) :] = self._model.embed_codes(self.engine.upload(torch.tensor(opening)))
        if "hidden" in brief:
            hidden = self.engine.upload(brief["hidden"]).to(self._dtype)
            sound[self.engine.upload(is_media.nonzero()[:, 0])] = self._model.project_hidden(hidden)
        after = counting(count - user_rows) + (following(brief["positions"]) if user_rows else 0)
        return _Utterance(
            words=torch.tensor(brief["ids"], dtype=torch.int64)
            .masked_fill(is_media, NO_TEXT)
            .tolist()
            + header,
            keys=brief["keys"] + [f"{voice} {word}" for word in header],
            sound=sound,
            positions=torch.cat((brief["positions"], after.float())),
            unspoken=list(brief.get("text", ())),
            most_steps=min(self._rules["max_new_tokens"], self.settings.kv_cache_tokens - count),
        )

    @op(outputs=3)
    def frame(
        self, call: Call, state: _Utterance, arrived: Chunk | None
    ) -> Generator[Job, Extended, tuple[Any, ...]]:
        """One step: the next state, the frame unless speech has ended, and whether it has.

        It waits for `arrived`.
        """
        unspoken = state.unspoken + (arrived.new if arrived else [])
        if not (unspoken or state.tokens):
            return state, None, True
        after_text = (
            self._config.tts_eos_token_id
            if state.steps == state.tokens
            else self._config.tts_pad_token_id
        )
        word = unspoken[0] if unspoken else after_text
        rows = {"words": [*state.words, word], "sound": state.sound, "positions": state.positions}
        keys = None if state.keys is None else [*state.keys, word]
        sampling = self._sampling(call.seed, call.params.temperature == 0, state.first_codes)
        extended = yield self.engine.extend(state.context, rows, keys=keys, sampling=sampling)
        state = _Utterance(
            words=[],
            keys=None,
            sound=extended.outputs["sound"][None],
            positions=[[following(state.positions)] * 3],
            unspoken=unspoken[1:],
            most_steps=state.most_steps,
            context=extended.context,
            tokens=state.tokens + bool(unspoken),
            steps=state.steps + 1,
            first_codes=remember(state.first_codes, extended.sampled.item()),
        )
        last = self._at_limit(state)
        end = self._config.talker_config.codec_eos_token_id
        frame: Later[list[int] | None] = extended.sampled.map(
            lambda codes: None if last or codes[0] == end else codes
        )
        return state, frame, last or frame.map(lambda codes: codes is None)

    @op()
    def account(self, call: Call, usage: dict[str, Any], state: _Utterance) -> dict[str, Any]:
        cut = (
            self._at_limit(state)
            and state.first_codes[-1].value != self._config.talker_config.codec_eos_token_id
        )
        return usage | {"finish_reason": "length"} if cut else usage

    @op()
    def tally(self, call: Call, state: _Utterance) -> int:
        return state.tokens

    def _silence(self, rows: int) -> Tensor:
        return torch.zeros(rows, self._model.width, dtype=self._dtype, device=self._device)

    def _at_limit(self, state: _Utterance) -> bool:
        """As in the reference, the step that reaches the limit makes no frame."""
        return state.steps >= min(
            state.most_steps, _SPARE_FRAMES + _MAX_FRAMES_PER_TOKEN * state.tokens
        )

    def _sampling(self, seed: int, greedy: bool, penalised: Sequence[Any]) -> list[Sampling]:
        rules = self._rules
        temperature = 0 if greedy else rules["temperature"]
        knobs = (
            temperature,
            rules["top_k"],
            rules["top_p"],
            rules["repetition_penalty"],
            penalised,
        )
        return [
            Sampling(seed, *knobs),
            Sampling(seed, float(temperature > 0), _PREDICTOR_TOP_K, _PREDICTOR_TOP_P),
        ]
