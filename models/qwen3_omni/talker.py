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
from .positions import next_position, sequential_positions
from .prompt import Prompt
from .speech_model import NO_TEXT, SpeechModel

_DEFAULT_VOICE = "ethan"
_READ_ALOUD = "Read the text aloud."
_PUBLISHED_DEFAULTS = {
    "max_new_tokens": 4096,
    "temperature": 0.9,
    "top_k": 50,
    "top_p": 1.0,
    "repetition_penalty": 1.05,
}
_PREDICTOR_TOP_K = 50
_PREDICTOR_TOP_P = 0.8
# No speech is this slow, so the limit only ends a Talker that has failed to stop.
_SPARE_FRAMES = 250
_MAX_FRAMES_PER_TOKEN = 25


class TalkerSettings(EngineSettings):
    """A setting that is None comes from the checkpoint's generation_config.json."""

    dtype: Dtype = "checkpoint"
    kv_cache_tokens: int = Field(65536, ge=32)
    max_new_tokens: int | None = Field(None, ge=2)
    temperature: float | None = Field(None, ge=0, le=2)
    top_k: int | None = Field(None, ge=0, lt=2**31)
    top_p: float | None = Field(None, gt=0, le=1)
    repetition_penalty: float | None = Field(None, ge=0.1, le=10)


class _Utterance(NamedTuple):
    """The state that the frame loop carries.

    `words`, `keys`, `sound` and `positions` are the next step's rows. The last row's text token is
    missing, because it may not have arrived yet.
    """

    words: list[int]
    keys: list[Any] | None
    sound: Tensor
    positions: Tensor | list[list[float]]
    unspoken: list[int]
    max_steps: int
    context: KVContext | None = None
    tokens: int = 0
    steps: int = 0
    first_codes: Sequence[Any] = ()
    """Each frame's first code so far. The last is the latest step's, as a `Later`."""


class Talker(Component):
    """Runs the Talker and its code predictor. Each step takes a text token and makes a frame."""

    Settings = TalkerSettings
    checkpoints = (CHECKPOINT,)
    shardable = True

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        config = omni_config(setup, speech=True)
        self._config = config
        self._template = load_template(setup, config)

        stored = read_json(folder_of(setup) / "generation_config.json")
        self._generation = {
            name: stored.get(f"talker_{name}", value) for name, value in _PUBLISHED_DEFAULTS.items()
        }
        self._generation |= setup.settings.model_dump(
            include=set(_PUBLISHED_DEFAULTS), exclude_none=True
        )

        voices = {name.lower(): code for name, code in config.talker_config.speaker_id.items()}
        self._default_voice = voices.get(_DEFAULT_VOICE, next(iter(voices.values())))
        # The model's own voices are listed first, and win over OpenAI's of the same name.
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
                "positions": sequential_positions(count).float(),
            }
            sampling = self._sampling(0, greedy=False, penalised=())
            yield self.engine.extend(None, rows, sampling=sampling)

    @op()
    def unmark(self, call: Call, piece: Chunk) -> Generator[Any, Any, Items]:
        return (yield from strip_markup(call, piece))

    @op()
    def read(self, call: Call, passage: tuple[str, int]) -> dict[str, Any] | Items:
        """Returns a brief (the Talker's prompt) for a given text.

        The Talker sees only a text's embeddings, so no Thinker has to repeat the text.
        """
        text = passage[0].strip()
        if not any(map(str.isalnum, text)):
            return Items()
        messages = [{"role": "user", "content": [call.params.instructions or _READ_ALOUD]}]
        turns = Prompt(self._config, self._template.encode(messages), {}, {}).user_turns()
        return turns | {"text": self._template.plain(text)}

    @op()
    def begin(self, call: Call, brief: dict[str, Any]) -> _Utterance:
        """Builds the first step's rows: the user's turns, then a header that names the voice."""
        config = self._config
        talker = self._config.talker_config
        voice = self._voices.get(call.params.voice, self._default_voice)
        opening_codes = [
            talker.codec_nothink_id,
            talker.codec_think_bos_id,
            talker.codec_think_eos_id,
            voice,
            talker.codec_pad_id,
            talker.codec_bos_id,
        ]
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
        opening = self.engine.upload(torch.tensor(opening_codes))
        sound[-len(opening_codes) :] = self._model.embed_codes(opening)
        if "hidden" in brief:
            hidden = self.engine.upload(brief["hidden"]).to(self._dtype)
            media_rows = self.engine.upload(is_media.nonzero()[:, 0])
            sound[media_rows] = self._model.project_hidden(hidden)

        user_ids = torch.tensor(brief["ids"], dtype=torch.int64).masked_fill(is_media, NO_TEXT)
        header_start = next_position(brief["positions"]) if user_rows else 0
        header_positions = sequential_positions(count - user_rows) + header_start
        return _Utterance(
            words=user_ids.tolist() + header,
            keys=brief["keys"] + [f"{voice} {word}" for word in header],
            sound=sound,
            positions=torch.cat((brief["positions"], header_positions.float())),
            unspoken=list(brief.get("text", ())),
            max_steps=min(
                self._generation["max_new_tokens"], self.settings.kv_cache_tokens - count
            ),
        )

    @op(outputs=3)
    def frame(
        self, call: Call, state: _Utterance, arrived: Chunk | None
    ) -> Generator[
        Job, Extended, tuple[_Utterance, Later[list[int] | None] | None, Later[bool] | bool]
    ]:
        """Decodes one frame, once the Thinker's next token or the text's end has `arrived`.

        Returns the next state, the frame (None if speech has ended), and whether speech has ended.
        """
        unspoken = state.unspoken + (arrived.new if arrived else [])
        if not (unspoken or state.tokens):
            return state, None, True

        text_tokens = state.tokens
        if unspoken:
            word = unspoken[0]
            text_tokens += 1
        elif state.steps == state.tokens:
            word = self._config.tts_eos_token_id
        else:
            word = self._config.tts_pad_token_id
        rows = {"words": [*state.words, word], "sound": state.sound, "positions": state.positions}
        keys = None if state.keys is None else [*state.keys, word]
        sampling = self._sampling(call.seed, call.params.temperature == 0, state.first_codes)
        extended = yield self.engine.extend(state.context, rows, keys=keys, sampling=sampling)

        state = _Utterance(
            words=[],
            keys=None,
            sound=extended.outputs["sound"][None],
            positions=[[next_position(state.positions)] * 3],
            unspoken=unspoken[1:],
            max_steps=state.max_steps,
            context=extended.context,
            tokens=text_tokens,
            steps=state.steps + 1,
            first_codes=remember(state.first_codes, extended.sampled.item()),
        )
        at_limit = self._at_limit(state)
        end = self._config.talker_config.codec_eos_token_id
        frame: Later[list[int] | None] = extended.sampled.map(
            lambda codes: None if at_limit or codes[0] == end else codes
        )
        if at_limit:
            return state, frame, True
        return state, frame, frame.map(lambda codes: codes is None)

    @op()
    def account(self, call: Call, usage: dict[str, Any], state: _Utterance) -> dict[str, Any]:
        """Returns the usage, with the finish reason `length` if the speech was cut short."""
        end = self._config.talker_config.codec_eos_token_id
        if self._at_limit(state) and state.first_codes[-1].value != end:
            return usage | {"finish_reason": "length"}
        return usage

    @op()
    def tally(self, call: Call, state: _Utterance) -> int:
        """Returns how many text tokens the utterance spoke."""
        return state.tokens

    def _silence(self, rows: int) -> Tensor:
        return torch.zeros(rows, self._model.width, dtype=self._dtype, device=self._device)

    def _at_limit(self, state: _Utterance) -> bool:
        """Whether the step limit is reached. As in the reference, that step makes no frame."""
        limit_for_text = _SPARE_FRAMES + _MAX_FRAMES_PER_TOKEN * state.tokens
        return state.steps >= min(state.max_steps, limit_for_text)

    def _sampling(self, seed: int, greedy: bool, penalised: Sequence[Any]) -> list[Sampling]:
        """Returns the sampling for a frame's first code, and that for the code predictor."""
        generation = self._generation
        temperature = 0 if greedy else generation["temperature"]
        first_code = Sampling(
            seed,
            temperature,
            generation["top_k"],
            generation["top_p"],
            generation["repetition_penalty"],
            penalised,
        )
        predictor_temperature = 1.0 if temperature > 0 else 0.0
        predictor = Sampling(seed, predictor_temperature, _PREDICTOR_TOP_K, _PREDICTOR_TOP_P)
        return [first_code, predictor]
