"""What one would write without streamflow, on the same checkpoints."""

import functools
import io
import re
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import soxr
import torch
import transformers
from piper import PiperVoice

from streamflow import Audio
from streamflow.loadgen.meter import PlaybackMeter
from streamflow.topology import load_topology

from .harness import FASTEST_DTYPE

TOPOLOGY = load_topology("voice")
QUESTIONS = [
    "Why is the sky blue?",
    "What is the capital of France?",
    "How do I make a good cup of tea?",
    "Can you tell me something about the moon?",
    "What should I see when I visit London?",
    "How does a bicycle stay upright?",
    "Who wrote Romeo and Juliet?",
    "What is the best way to learn a new language?",
    "Why do cats like to sleep in the sun?",
]

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


@functools.cache
def tokenizer() -> transformers.PreTrainedTokenizerBase:
    return transformers.AutoTokenizer.from_pretrained(TOPOLOGY.checkpoints["llm"])


@functools.cache
def llm(dtype: torch.dtype) -> transformers.PreTrainedModel:
    return transformers.AutoModelForCausalLM.from_pretrained(
        TOPOLOGY.checkpoints["llm"], dtype=dtype
    )


@functools.cache
def whisper() -> tuple[transformers.WhisperProcessor, transformers.PreTrainedModel]:
    name = TOPOLOGY.checkpoints["whisper"]
    model = transformers.WhisperForConditionalGeneration.from_pretrained(name, dtype=FASTEST_DTYPE)
    return transformers.WhisperProcessor.from_pretrained(name), model


@functools.cache
def piper() -> PiperVoice:
    return PiperVoice.load(TOPOLOGY.model.checkpoints["piper"].fetch(TOPOLOGY.checkpoints["piper"]))


def encode(prompts: list[tuple[str, str]]) -> transformers.BatchEncoding:
    chats = [
        [{"role": "system", "content": system}, {"role": "user", "content": text}]
        for system, text in prompts
    ]
    return tokenizer().apply_chat_template(chats, add_generation_prompt=True, return_tensors="pt")


def speak(text: str) -> PlaybackMeter:
    voice = piper()
    meter = PlaybackMeter()
    for sentence in voice.synthesize(text):
        meter.add(len(sentence.audio_float_array) / sentence.sample_rate)
    return meter


def answer(
    system: str, question: bytes, max_tokens: int, first_sentence_only: bool = False
) -> PlaybackMeter:
    """The script: transcribes, then generates while another thread speaks each sentence.

    With `first_sentence_only` it stops generating there, which only makes its first audio sooner.
    """
    processor, recogniser = whisper()
    thinker = llm(FASTEST_DTYPE)
    meter = PlaybackMeter()
    audio = Audio.read(question)
    features = processor(
        soxr.resample(audio.samples, audio.rate, 16000), sampling_rate=16000, return_tensors="pt"
    )
    heard = recogniser.generate(features.input_features.to(FASTEST_DTYPE), language="en")
    prompt = encode([(system, processor.decode(heard[0], skip_special_tokens=True).strip())])
    spoken = prompt["input_ids"].shape[1]

    def say(text: str) -> None:
        for sentence in piper().synthesize(text):
            meter.add(len(sentence.audio_float_array) / sentence.sample_rate)

    def pass_on(ids: torch.Tensor, scores: object = None, ended: bool = False) -> torch.Tensor:
        nonlocal spoken
        text = tokenizer().decode(ids[0, spoken:], skip_special_tokens=True)
        if ended := bool(text.strip() and (ended or re.search(r"[.!?\n]\s*$", text))):
            spoken = ids.shape[1]
            said.append(mouth.submit(say, text))
        return torch.tensor([ended and first_sentence_only])

    with ThreadPoolExecutor(1) as mouth:
        said: list[Future[None]] = []
        ids = thinker.generate(
            **prompt, max_new_tokens=max_tokens, do_sample=False, stopping_criteria=[pass_on]
        )
        pass_on(ids, ended=True)
    for each in said:
        each.result()
    return meter


def faster_whisper(folder: Path) -> Callable[[bytes], str]:
    """The same checkpoint in int8. It decodes greedily, with no timestamps and no fallback."""
    from ctranslate2.converters import TransformersConverter
    from faster_whisper import WhisperModel

    files = ["tokenizer.json", "preprocessor_config.json"]
    converted = TransformersConverter(TOPOLOGY.checkpoints["whisper"], copy_files=files).convert(
        str(folder / "whisper"), quantization="int8"
    )
    model = WhisperModel(converted, "cpu", compute_type="int8", cpu_threads=torch.get_num_threads())
    options = {"language": "en", "beam_size": 1, "temperature": 0, "without_timestamps": True}
    return lambda wav: "".join(
        segment.text for segment in model.transcribe(io.BytesIO(wav), **options)[0]
    )
