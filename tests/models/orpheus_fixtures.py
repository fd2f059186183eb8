"""Tiny Orpheus and SNAC checkpoints in the published layouts, and what transformers and snac make
of them.
"""

import functools
import json
from unittest import mock

import numpy as np
import snac
import torch
import transformers
import yaml

from streamflow import Audio
from streamflow.engines import derive_seed
from streamflow.layers import hashed_normal
from streamflow.model import Setup
from streamflow_models.orpheus import MODEL
from tests.building import build
from tests.helpers import ROOT
from tests.runtime.cluster import Cluster

from .omni_fixtures import save_tokenizer

END = 128258
FIRST = 128266
FRAMES = 12
LLAMA = {
    "vocab_size": 156940,
    "tie_word_embeddings": False,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
}
LLAMA["rope_parameters"] = {
    "rope_type": "llama3",
    "rope_theta": 5e5,
    "factor": 32.0,
    "low_freq_factor": 1.0,
}
LLAMA["rope_parameters"] |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
SNAC = {
    "sampling_rate": 24000,
    "encoder_rates": [2, 4, 8, 8],
    "decoder_rates": [8, 8, 4, 2],
    "vq_strides": [4, 2, 1],
}
SNAC |= {
    "attn_window_size": None,
    "codebook_size": 4096,
    "codebook_dim": 8,
    "noise": True,
    "depthwise": True,
}


def save_llama(folder, dtype=torch.float32, **sizes):
    torch.manual_seed(0)
    model = (
        transformers.LlamaForCausalLM(transformers.LlamaConfig(**LLAMA, **sizes))
        .eval()
        .requires_grad_(False)
    )
    for name, weight in model.named_parameters():
        weight.normal_(std=1 if "embed" in name else weight.shape[-1] ** -0.5).add_("norm" in name)
        weight.copy_(weight.to(dtype))
    model.save_pretrained(folder, max_shard_size="30MB" if dtype == torch.float32 else "5GB")
    save_tokenizer(folder)
    return model


def save_snac(folder, encoder_dim, decoder_dim):
    torch.manual_seed(0)
    config = SNAC | {"encoder_dim": encoder_dim, "decoder_dim": decoder_dim}
    model = snac.SNAC(**config).eval().requires_grad_(False)
    for name, weight in model.named_parameters():
        if name.endswith(("alpha", "original0")):
            weight.mul_(torch.rand_like(weight) + 0.7)
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    torch.save(model.state_dict(), folder / "pytorch_model.bin")
    return model


def valid_ids(written):
    slot = written % 7
    return [
        *range(FIRST + 4096 * slot, FIRST + 4096 * (slot + 1)),
        *[END] * (written > 0 and slot == 0),
    ]


def levels_of(codes):
    frames = torch.tensor(codes).view(1, -1, 7)
    return [frames[:, :, slots].flatten(1) for slots in ([0], [1, 4], [2, 3, 5, 6])]


class Reference:
    def __init__(self, folder):
        self.folders = {"llm": folder / "llm", "snac": folder / "snac"}
        sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "head_dim": 16}
        self.llama = save_llama(
            self.folders["llm"], num_attention_heads=4, num_key_value_heads=2, **sizes
        )
        self.llama.lm_head.weight[END] *= 2.5  # so that some texts end before their limit
        self.llama.save_pretrained(self.folders["llm"], max_shard_size="30MB")
        self.snac = save_snac(self.folders["snac"], 2, 64)
        self.codes = functools.cache(self.codes)
        self._tokenizer = transformers.AutoTokenizer.from_pretrained(self.folders["llm"])

    def codes(self, text, voice="tara"):
        ids = [
            128259,
            128000,
            *self._tokenizer.encode(f"{voice}: {text}"),
            128009,
            128260,
            128261,
            128257,
        ]
        written = self.llama.generate(
            torch.tensor([ids]),
            prefix_allowed_tokens_fn=lambda _, so_far: valid_ids(len(so_far) - len(ids)),
            max_new_tokens=7 * FRAMES,
            do_sample=False,
            repetition_penalty=1.3,
            eos_token_id=END,
            pad_token_id=END,
        )[0, len(ids) :].tolist()
        return [(token - FIRST) % 4096 for token in written if token != END]

    def samples(self, codes, seed=None, passage=0):
        """Whole decoding: with no noise, or with that of a request's seed."""
        blocks = iter(range(4))

        def noise(shape, **options):
            key = torch.tensor(derive_seed(derive_seed(seed, "snac"), passage))
            return hashed_normal(key, torch.arange(shape[2]) * 4 + next(blocks)).view(shape) * (
                seed is not None
            )

        with mock.patch.object(torch, "randn", noise):
            return self.snac.decode(levels_of(codes)).flatten().numpy()

    def topology(self, folder, dtype="float32", name="orpheus"):
        topology = yaml.safe_load((ROOT / f"topologies/{name}.yaml").read_text())
        topology["checkpoints"] = {name: str(path) for name, path in self.folders.items()}
        topology["nodes"]["llm"] |= {"dtype": dtype, "max_frames": FRAMES}
        (path := folder / "orpheus.yaml").write_text(yaml.safe_dump(topology))
        return path


class Choir(Cluster):
    """The real components in this process, on two hosts.

    It notes each request's codes and windows, by seed.
    """

    def __init__(self, folders, device="cpu", **settings):
        components = {}
        settings["llm"] = {"max_frames": FRAMES} | settings.get("llm", {})
        for name, node in MODEL.nodes(MODEL.tasks).items():
            own = node.component.Settings(**{"dtype": "float32"} | settings.get(name, {}))
            components[name] = build(
                node.component, Setup(own, torch.device(device), {name: folders[name]})
            )
        super().__init__(MODEL, {"llm": "llm", "snac": "snac"}, components)
        self.windows = {}
        decode = components["snac"].decode
        components["snac"].decode = lambda call, window: (
            self.windows.setdefault(call.params.seed, []).append(window) or decode(call, window)
        )

    def say(self, *texts, seed=0, **params):
        """For each text, its codes and its samples."""
        self.windows.clear()
        params = {"temperature": 0} | params
        sessions = [
            self.open("speak", {"text": [text]}, seed=seed + n, **params)
            for n, text in enumerate(texts)
        ]
        replies = self.finish(*sessions)
        assert [session.error for session in sessions] == [None] * len(texts)
        return [
            (
                [code for window in self.windows[seed + n] for code in window.new],
                Audio.join(reply["audio"]).samples,
            )
            for n, reply in enumerate(replies)
        ]


def assert_matches(said, reference, text, voice="tara"):
    codes = reference.codes(text, voice)
    assert said[0] == codes
    np.testing.assert_allclose(said[1], reference.samples(codes), atol=1e-4, rtol=0)
