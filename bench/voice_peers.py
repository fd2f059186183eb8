"""What one would write without streamflow, on the same checkpoints."""

import functools
import re
import time

import soxr
import torch
import transformers
from piper import PiperVoice

from streamflow import Audio
from streamflow.topology import load_topology

from .harness import FASTEST_DTYPE

TOPOLOGY = load_topology("voice")

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


@functools.cache
def tokenizer() -> transformers.PreTrainedTokenizerBase:
    return transformers.AutoTokenizer.from_pretrained(TOPOLOGY.checkpoints["llm"], padding_side="left")


@functools.cache
def llm(dtype: torch.dtype) -> transformers.PreTrainedModel:
    return transformers.AutoModelForCausalLM.from_pretrained(TOPOLOGY.checkpoints["llm"], dtype=dtype)


@functools.cache
def whisper() -> tuple[transformers.WhisperProcessor, transformers.PreTrainedModel]:
    name = TOPOLOGY.checkpoints["whisper"]
    model = transformers.WhisperForConditionalGeneration.from_pretrained(name, dtype=FASTEST_DTYPE)
    return transformers.WhisperProcessor.from_pretrained(name), model


@functools.cache
def piper() -> PiperVoice:
    return PiperVoice.load(TOPOLOGY.model.checkpoints["piper"].fetch(TOPOLOGY.checkpoints["piper"]))


def encode(prompts: list[tuple[str, str]]) -> transformers.BatchEncoding:
    chats = [[{"role": "system", "content": system}, {"role": "user", "content": text}] for system, text in prompts]
    return tokenizer().apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")


def token_rates(dtype: torch.dtype, tokens: int, prompts: list[tuple[str, str]]) -> tuple[float, float]:
    """Tokens a second from one static batch: with the prefill, and after it."""
    model, times = llm(dtype), [time.perf_counter()]

    def note_time(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        times.append(time.perf_counter())
        return scores

    lengths = {"min_new_tokens": tokens, "max_new_tokens": tokens}
    model.generate(**encode(prompts), **lengths, do_sample=False, logits_processor=[note_time])
    return len(prompts) * tokens / (times[-1] - times[0]), len(prompts) * (tokens - 1) / (times[-1] - times[1])


def first_speech_ms(text: str) -> float:
    voice, started = piper(), time.perf_counter()
    next(iter(voice.synthesize(text)))
    return (time.perf_counter() - started) * 1000


def first_answer_ms(system: str, question: bytes) -> float:
    """Transcribe, generate until a sentence ends, and synthesise it.

    A script that streams by sentence would go on generating meanwhile. Stopping instead only makes this sooner.
    """
    (processor, listener), thinker, started = whisper(), llm(FASTEST_DTYPE), time.perf_counter()
    audio = Audio.read(question)
    features = processor(soxr.resample(audio.samples, audio.rate, 16000), sampling_rate=16000, return_tensors="pt")
    heard = listener.generate(features.input_features.to(FASTEST_DTYPE), language="en")
    prompt = encode([(system, processor.decode(heard[0], skip_special_tokens=True).strip())])

    def reply(ids: torch.Tensor) -> str:
        return tokenizer().decode(ids[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True)

    def sentence_ended(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        return torch.tensor([bool(re.search(r"[.!?\n]\s*$", reply(ids)))])

    ids = thinker.generate(**prompt, max_new_tokens=256, do_sample=False, stopping_criteria=[sentence_ended])
    next(iter(piper().synthesize(reply(ids))))
    return (time.perf_counter() - started) * 1000
