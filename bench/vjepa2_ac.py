"""The cached rollout beside recomputing the history at each step, at the published size.

The weights are random, and both sides have the same dtype. Neither side's time includes encoding
the first frame.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

from streamflow import Client
from streamflow_models.vjepa2.transformer import rotation

from .harness import FASTEST_DTYPE, HEADER, row, server

OUTER = 1408
WIDTH = 1024
LAYERS = 24
HEADS = 16
SIDE = 16
ROWS = 2 + SIDE**2
CONFIG = {
    "img_size": 16 * SIDE,
    "encoder": {"embed_dim": OUTER, "depth": 0, "num_heads": 22, "mlp_hidden_dim": 6144},
    "predictor": {
        "embed_dim": WIDTH,
        "depth": LAYERS,
        "num_heads": HEADS,
        "mlp_hidden_dim": 4 * WIDTH,
    },
}


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.out = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x, rotate, mask):
        query, key, value = self.qkv(x).view(len(x), 3, HEADS, -1).unbind(1)
        heads = (part.transpose(0, 1)[None] for part in (rotate(query), rotate(key), value))
        x = x + self.out(F.scaled_dot_product_attention(*heads, mask)[0].transpose(0, 1).flatten(1))
        return x + self.mlp(x)


class Recomputing(nn.Module):
    """In plain torch, with a block-causal mask over all frames, as Meta's code runs it."""

    def __init__(self) -> None:
        super().__init__()
        self.patches = nn.Linear(OUTER, WIDTH)
        self.poses = nn.Linear(7, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(LAYERS))
        self.out = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, OUTER), nn.LayerNorm(OUTER))

    def forward(self, frames, poses):
        x = torch.cat((self.poses(poses), self.patches(frames)), 1).flatten(0, 1)
        times = torch.arange(len(x)) // ROWS
        rows = torch.arange(len(x)) % ROWS
        rotate = rotation(times * SIDE**2 + (rows - 2).clamp(min=0), SIDE, WIDTH // HEADS)
        for block in self.blocks:
            x = block(x, rotate, times[:, None] >= times)
        return self.out(x[-(SIDE**2) :])


@torch.inference_mode()
def recomputed(model: Recomputing, horizon: int) -> list[float]:
    """The seconds until each step's latent."""
    frames = torch.randn(1, SIDE**2, OUTER, dtype=FASTEST_DTYPE)
    poses = torch.randn(horizon, 2, 7, dtype=FASTEST_DTYPE)
    started = time.perf_counter()
    times = []
    for step in range(horizon):
        frames = torch.cat((frames, model(frames, poses[: step + 1])[None]))
        times.append(time.perf_counter() - started)
    return times


def cached(client: Client, horizon: int) -> list[float]:
    rng = np.random.default_rng(0)
    inputs = {"frames": rng.integers(0, 256, (256, 256, 3), np.uint8), "states": np.zeros(7)}
    started = time.perf_counter()
    response = client.stream("rollout", inputs | {"actions": rng.normal(0, 0.01, (horizon, 7))})
    return [time.perf_counter() - started for _ in response]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--horizons", type=int, nargs="+", default=[4, 15, 30])
    horizons = parser.parse_args().horizons
    peer = Recomputing().to(FASTEST_DTYPE)
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "config.json").write_text(json.dumps(CONFIG))
        with server("vjepa2_ac", "--checkpoint", folder, "--device", "cpu", "--random-weights") as (
            url,
            _,
        ):
            client = Client(url)
            cached(client, 2)
            recomputed(peer, 2)
            # The peer takes so long that one run has to do. Ours runs before and after it, to show
            # any drift.
            before = cached(client, max(horizons))
            theirs = recomputed(peer, max(horizons))
            after = cached(client, max(horizons))
    print(f"{FASTEST_DTYPE}; {torch.get_num_threads()} threads\n\n{HEADER}")
    for horizon in horizons:
        ours = [before[horizon - 1], after[horizon - 1]]
        row(
            f"Seconds to horizon {horizon}",
            ours,
            "recomputation",
            [theirs[horizon - 1]] * 2,
            lower_wins=True,
        )


if __name__ == "__main__":
    main()
