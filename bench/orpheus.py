"""The Orpheus server beside transformers with a SNAC window for each frame, on random weights.

The Llama has the published layers and vocabulary, and a quarter of the width. SNAC has its
published size.
"""

import argparse
import functools
import itertools
import json
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
import transformers

from streamflow import Client
from tests.models.orpheus_fixtures import END, FIRST, levels_of, save_llama, save_snac

from .harness import FASTEST_DTYPE, HEADER, interleave, listen, row, server

FRAMES = 36
AT_ONCE = 16
WINDOW = 4
FRAME_SECONDS = 2048 / 24000
SIZES = {"num_hidden_layers": 28, "hidden_size": 768, "intermediate_size": 2048, "head_dim": 128}
SIZES |= {"num_attention_heads": 6, "num_key_value_heads": 2}
_numbers = itertools.count(1000)


def fresh_texts(count: int) -> list[str]:
    return [f"{next(_numbers)} is the number to say." for _ in range(count)]


def served(client: Client, texts: list[str]) -> tuple[float, float]:
    """Audio seconds a second, and the milliseconds to the last request's first audio."""
    with ThreadPoolExecutor(len(texts)) as pool:
        started = time.perf_counter()
        meters = list(pool.map(lambda text: listen(client, "speak", {"text": text}), texts))
    assert all(abs(meter.seconds - FRAMES * FRAME_SECONDS) < 1e-3 for meter in meters)
    seconds = sum(meter.seconds for meter in meters)
    speed = seconds / (time.perf_counter() - started)
    return speed, max(meter.first_audio for meter in meters) * 1000


class Windows(transformers.generation.BaseStreamer):
    """As its makers stream: after each frame, the last four are decoded and the second is kept."""

    def __init__(self, codec: Any) -> None:
        self._codec = codec
        self._steps = []
        self.first_audio = 0.0

    def put(self, ids: torch.Tensor) -> None:
        self._steps += [(ids - FIRST) % 4096] * (ids.ndim == 1)
        if len(self._steps) >= 7 * WINDOW and len(self._steps) % 7 == 0:
            each = [
                levels_of(codes) for codes in torch.stack(self._steps[-7 * WINDOW :], 1).tolist()
            ]
            self._codec.decode(list(map(torch.cat, zip(*each, strict=True))))
            self.first_audio = self.first_audio or time.perf_counter()

    def end(self) -> None:
        pass


def generated(llama: Any, codec: Any, tokenizer: Any, texts: list[str]) -> tuple[float, float]:
    """The same, from one static batch.

    The three frames that its windows never give are counted too.
    """
    started = time.perf_counter()
    windows = Windows(codec)
    ids = torch.tensor(
        [
            [128259, 128000, *tokenizer.encode(f"tara: {t}"), 128009, 128260, 128261, 128257]
            for t in texts
        ]
    )
    sampling = {"do_sample": True, "temperature": 0.6, "top_p": 0.8, "repetition_penalty": 1.3}
    llama.generate(
        ids,
        max_new_tokens=7 * FRAMES,
        eos_token_id=END,
        pad_token_id=END,
        streamer=windows,
        **sampling,
    )
    speed = len(texts) * FRAMES * FRAME_SECONDS / (time.perf_counter() - started)
    return speed, (windows.first_audio - started) * 1000


def compare(folder: Path, runs: int) -> None:
    llama = save_llama(folder / "llm", torch.bfloat16, **SIZES)
    codec = save_snac(folder / "snac", 48, 1024)
    llama.lm_head.weight[END] = 0  # so that no request stops early
    llama.to(torch.bfloat16).save_pretrained(folder / "llm")
    llama = transformers.LlamaForCausalLM.from_pretrained(folder / "llm", dtype=FASTEST_DTYPE)
    peer = functools.partial(
        generated, llama, codec, transformers.AutoTokenizer.from_pretrained(folder / "llm")
    )
    topology = {"model": "orpheus", "checkpoints": {"llm": "./llm", "snac": "./snac"}}
    topology |= {
        "partitions": {name: {"nodes": name} for name in ("llm", "snac")},
        "nodes": {"llm": {"max_frames": FRAMES}},
    }
    (folder / "orpheus.yaml").write_text(json.dumps(topology))
    print(
        f"{llama.num_parameters() / 1e6:.0f}M parameters in {FASTEST_DTYPE}; "
        f"{torch.get_num_threads()} threads\n"
    )
    with server(str(folder / "orpheus.yaml"), "--no-deadlines") as (url, _):
        contenders = {"ours": functools.partial(served, Client(url)), "peer": peer}
        interleave(contenders, [fresh_texts(1)])
        alone = interleave(contenders, [fresh_texts(1) for _ in range(runs)])
        many = interleave(contenders, [fresh_texts(AT_ONCE) for _ in range(runs)])

    def column(results: dict[str, list[Any]], name: str, index: int = 0) -> list[float]:
        return [each[index] for each in results[name]]

    print(HEADER)
    row("Audio seconds a second at 1", column(alone, "ours"), "generate", column(alone, "peer"))
    for how, results in (("one at a time", alone), ("as one batch", many)):
        row(
            f"Audio seconds a second at {AT_ONCE}",
            column(many, "ours"),
            f"generate, {how}",
            column(results, "peer"),
        )
    row(
        "First audio, ms",
        column(alone, "ours", 1),
        "generate",
        column(alone, "peer", 1),
        lower_wins=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3)
    runs = parser.parse_args().runs
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder, torch.inference_mode():
        compare(Path(folder), runs)


if __name__ == "__main__":
    main()
