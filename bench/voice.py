"""The `voice` server, through its WebSocket, beside transformers, piper-tts and a script made of both."""

import argparse
import functools
import itertools
import time
from concurrent.futures import ThreadPoolExecutor

import torch

from streamflow import Audio, Client
from streamflow_models.voice.params import ConverseParams

from . import voice_peers as peers
from .harness import HEADER, interleave, listen, peak_memory, row, server

NEW_TOKENS = 64
# With the chat template and a numbered system message, 64 tokens.
PROMPT = (
    "Explain to a curious child, in simple words and with a few examples from daily life, how the water in the "
    "oceans turns into clouds, falls as rain over the mountains, and finds its way home again in the end."
)
THIRTY_WORDS = (
    "The quick brown fox jumps over the lazy dog while the curious children watch from the old wooden bridge that "
    "crosses the quiet river near the edge of the village."
)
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
SYSTEM = ConverseParams().system
_numbers = itertools.count(1000)


def fresh_prompts(count: int) -> list[tuple[str, str]]:
    """They differ within the first page, so that the prefix cache gives no help."""
    return [(f"{next(_numbers)}.", PROMPT) for _ in range(count)]


def token_rates(client: Client, prompts: list[tuple[str, str]]) -> tuple[float, float]:
    """Tokens a second: with the prefill, and from when every request has its first."""

    def arrivals(prompt: tuple[str, str]) -> list[float]:
        params = {"system": prompt[0], "max_tokens": NEW_TOKENS, "ignore_eos": True, "temperature": 0}
        outputs = [(time.perf_counter(), *output) for output in client.stream("chat", {"text": prompt[1]}, **params)]
        (usage,) = [value for _, name, value in outputs if name == "usage"]
        assert (usage["completion_tokens"], usage["cached_tokens"]) == (NEW_TOKENS, 0)
        return [moment for moment, name, _ in outputs if name == "text"]

    with ThreadPoolExecutor(len(prompts)) as pool:
        started, times = time.perf_counter(), list(pool.map(arrivals, prompts))
    ended, prefilled = time.perf_counter(), max(each[0] for each in times)
    later = sum(moment > prefilled for each in times for moment in each)
    return len(prompts) * NEW_TOKENS / (ended - started), later / (max(each[-1] for each in times) - prefilled)


def bench_llm(client: Client, runs: int) -> None:
    contenders = {"ours": functools.partial(token_rates, client)}
    for name, dtype in (("transformers bf16", torch.bfloat16), ("transformers fp32", torch.float32)):
        contenders[name] = functools.partial(peers.token_rates, dtype, NEW_TOKENS)
    interleave(contenders, [fresh_prompts(1)])
    for count in (1, 8, 16):
        results = interleave(contenders, [fresh_prompts(count) for _ in range(runs)])
        ours = results.pop("ours")
        for (index, what), (name, peer) in itertools.product(enumerate(("with prefill", "decoding")), results.items()):
            row(f"Tokens/s at {count}, {what}", [r[index] for r in ours], name, [r[index] for r in peer])


def bench_speech(client: Client, runs: int) -> None:
    contenders = {"ours": lambda text: listen(client, "speak", {"text": text}), "piper": peers.first_speech_ms}
    interleave(contenders, [THIRTY_WORDS])
    results = interleave(contenders, [THIRTY_WORDS] * runs * 3)
    ours = [meter.first_audio * 1000 for meter in results["ours"]]
    row("First audio for 30 words, ms", ours, "piper-tts", results["piper"], lower_wins=True)


def spoken(client: Client, text: str) -> Audio:
    return client.run("speak", {"text": text}, seed=1)["audio"]


def bench_conversation(client: Client, runs: int) -> None:
    """Each question is asked once, so that only the system message is in the prefix cache."""
    contenders = {
        "ours": lambda audio: listen(client, "converse", {"audio": audio}, temperature=0, language="en"),
        "script": functools.partial(peers.first_answer_ms, SYSTEM),
    }
    interleave(contenders, [spoken(client, "Are you ready?").to_wav()])
    results = interleave(contenders, [spoken(client, question).to_wav() for question in QUESTIONS])
    ours = [meter.first_audio * 1000 for meter in results["ours"]]
    row("First audio after a spoken question, ms", ours, "sentence-streamed script", results["script"], lower_wins=True)
    print(f"| Stalls in those {len(ours)} answers | {sum(meter.stalls for meter in results['ours'])} | | | |")


def bench_memory(client: Client, runs: int) -> None:
    """Fills both KV caches, so that the peak is that of a server long in use."""
    client.run("chat", {"text": "word " * 8100}, max_tokens=8)
    question = spoken(client, THIRTY_WORDS)
    with ThreadPoolExecutor(8) as pool:
        for task in ("transcribe", "converse"):
            list(pool.map(functools.partial(client.run, task), [{"audio": question}] * 8))


BENCHES = {"llm": bench_llm, "speech": bench_speech, "conversation": bench_conversation, "memory": bench_memory}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=BENCHES, default=list(BENCHES))
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--topology", default="voice", help="one with the same checkpoints as voice")
    arguments = parser.parse_args()
    print(f"{torch.get_num_threads()} threads; the script runs in {peers.FASTEST_DTYPE}; ", end="")
    print(f"prompts have {peers.encode(fresh_prompts(1))['input_ids'].shape[1]} tokens\n")
    print(HEADER)
    with server(arguments.topology) as (url, pid):
        for name in arguments.only:
            BENCHES[name](Client(url), arguments.runs)
        print(f"| Peak memory of all its processes, MB | {peak_memory(pid) / 1e6:.0f} | | | |")


if __name__ == "__main__":
    main()
