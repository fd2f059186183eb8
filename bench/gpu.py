"""A first check of a GPU: Qwen3-Omni's parity on a tiny checkpoint, then its speed at the size of a given config.

Everything runs in this process, so it needs no network and no sockets. The weights are random.
"""

import argparse
import collections
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

from streamflow_models.qwen3_omni import MODEL
from tests.models.omni_fixtures import CONVERSATIONS, Omni, Reference

NODES = MODEL.nodes(MODEL.tasks)
FRAMES, NEW_TOKENS = 125, 32


def matches_reference(device: str) -> bool:
    """In float32, against transformers on the CPU."""
    torch.backends.cudnn.allow_tf32 = False
    with tempfile.TemporaryDirectory() as folder:
        reference = Reference(Path(folder))
        cluster = Omni(reference.folder, **{node: {"device": device} for node in NODES})
    print("| Conversation | Equal tokens | Equal codes | Waveform error |\n|---|---|---|---|")
    errors = []
    for (name, conversation), reply in zip(CONVERSATIONS.items(), cluster.ask(*CONVERSATIONS.values()), strict=True):
        expected = reference.generate(conversation)
        equal = reply["token_ids"] == expected.tokens, reply["codes"] == expected.codes
        errors.append(np.abs(reply["samples"] - expected.samples).max() if all(equal) else np.inf)
        print(f"| {name} | {equal[0]} | {equal[1]} | {errors[-1]:.1e} |")
    torch.backends.cudnn.allow_tf32 = True
    return all(error <= 1e-4 for error in errors)


def measure(config: Path, device: str, counts: list[int]) -> None:
    settings = {node: {"device": device, "random_weights": True} for node in NODES}
    settings["talker"]["max_new_tokens"] = FRAMES + 1
    cluster, times = Omni(config, **settings), collections.defaultdict(list)

    def timed(node, step):
        def run():
            started, finished = time.perf_counter(), step()
            torch.get_device_module(device).synchronize()
            times[node].append(time.perf_counter() - started)
            return finished

        return run

    for node, component in cluster.components.items():
        component.engine.step = timed(node, component.engine.step)
    print("\n| Requests | Audio seconds a second | Median step, ms |\n|---|---|---|")
    for run, count in enumerate([1, *counts]):
        times.clear()
        prompts = [[("user", f"{run}.{index}: tell me something.")] for index in range(count)]
        started = time.perf_counter()
        replies = cluster.ask(*prompts, temperature=None, max_tokens=NEW_TOKENS, ignore_eos=True)
        rate = sum(len(reply["samples"]) for reply in replies) / 24000 / (time.perf_counter() - started)
        steps = ", ".join(f"{node} {np.median(each) * 1000:.1f}" for node, each in times.items())
        print(f"| {count if run else 'warm-up'} | {rate:.2f} | {steps} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", type=Path, help="a folder with a Qwen3-Omni config.json")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--requests", type=int, nargs="+", default=[1, 32])
    arguments = parser.parse_args()
    passed = matches_reference(arguments.device)
    with torch.inference_mode():
        measure(arguments.config, arguments.device, arguments.requests)
    sys.exit(0 if passed else "The outputs differ from the reference.")


if __name__ == "__main__":
    main()
