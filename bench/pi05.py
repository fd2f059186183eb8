"""The pi0.5 server beside transformers' `sample_actions`, for one robot, on random weights.

It has the published layer counts, image size and chunk, and half of each published width.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
import transformers

from streamflow import Client
from tests.models.omni_fixtures import randomise
from tests.models.pi05_fixtures import sampled

from .harness import FASTEST_DTYPE, HEADER, interleave, row, server

CAMERAS = 2
TOKENS = 48


def save_checkpoint(folder: Path) -> None:
    """In bfloat16, as openpi converts them."""
    keys = transformers.PI05Config().to_dict()
    vlm = keys["vlm_config"]
    for part in (keys["dit_config"], vlm["text_config"], vlm["vision_config"]):
        part |= {
            key: part[key] // 2
            for key in ("hidden_size", "intermediate_size", "num_attention_heads")
        }
    vlm["hidden_size"] = 1024
    vlm["projection_dim"] = 1024
    vlm["vision_config"]["projection_dim"] = 1024
    with torch.device("meta"):
        model = transformers.PI05ForConditionalGeneration(transformers.PI05Config(**keys))
    randomise(model.to_empty(device="cpu"))
    # Or the flow would blow rounding up into different actions.
    for name, weight in model.named_parameters():
        if "embed" in name and weight.ndim == 2:
            weight /= weight.shape[1] ** 0.5
        elif "language_model" in name and "norm" in name:
            weight -= 1
    model.bfloat16().save_pretrained(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=5)
    runs = parser.parse_args().runs
    rng = np.random.default_rng(0)
    transformers.logging.disable_progress_bar()
    cases = [
        {
            "pixels": rng.uniform(-1, 1, (CAMERAS, 3, 224, 224)).astype(np.float32),
            "tokens": rng.integers(0, 250_000, TOKENS),
            "noise": rng.normal(size=(50, 32)).astype(np.float32),
        }
        for _ in range(1 + runs)
    ]

    def timed(work):
        def run(case):
            started = time.perf_counter()
            actions = work(case)
            return (time.perf_counter() - started) * 1000, actions

        return run

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        save_checkpoint(folder)
        model = transformers.PI05ForConditionalGeneration.from_pretrained(
            folder, dtype=FASTEST_DTYPE
        )
        topology = {"model": "pi05", "tasks": "sample", "checkpoints": {"pi05": "."}}
        (folder / "pi05.yaml").write_text(
            json.dumps(
                topology | {"partitions": {"all": {"nodes": ["vision", "prefix", "expert"]}}}
            )
        )
        with server(str(folder / "pi05.yaml")) as (url, _):
            contenders = {
                "ours": lambda case: Client(url).run("sample", case)["actions"],
                "peer": lambda case: sampled(model, **case),
            }
            results = interleave({name: timed(work) for name, work in contenders.items()}, cases)
    ours, our_actions = zip(*results["ours"][1:], strict=True)
    theirs, their_actions = zip(*results["peer"][1:], strict=True)
    print(
        f"{model.num_parameters() / 1e6:.0f}M parameters in {FASTEST_DTYPE}; "
        f"{torch.get_num_threads()} threads"
    )
    difference = np.abs(np.subtract(our_actions, their_actions)).max()
    print(f"The actions differ by at most {difference:.1e}\n\n{HEADER}")
    row("A chunk of actions, ms", ours, "sample_actions", theirs, lower_wins=True)


if __name__ == "__main__":
    main()
