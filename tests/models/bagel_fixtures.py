"""BAGEL's golden cases, which its makers' code gave on a tiny checkpoint, as requests."""

import json
from pathlib import Path

import numpy as np
import torch
from safetensors.numpy import load_file

from .stage import Stage, topology_with

TINY = Path(__file__).parent / "data/bagel"


class Golden:
    def __init__(self, folder):
        self.folder = Path(folder).resolve()
        self.index = json.loads((self.folder / "cases.json").read_text())
        cases = self.index["cases"]
        self.cases = cases if isinstance(cases, dict) else {case["name"]: case for case in cases}
        self._tensors = load_file(self.folder / "cases.safetensors")

    def tensor(self, name, what):
        return self._tensors[self.cases[name]["tensors"][what]]

    def topology(self, name, folder, **settings):
        """A shipped one, in float32 and with this checkpoint's limits."""
        limits = self.index["preprocess"]
        edges = {"shortest_edge": limits["vae"]["min"], "shortest_vit_edge": limits["vit"]["min"]}
        return topology_with(name, folder, self.folder, vit=edges, **settings)

    def request(self, name):
        """The task, its inputs and its parameters.

        The makers' counts of tokens and steps are one more than ours.
        """
        case = self.cases[name]
        given = case["params"]
        images = sum("image" in each for each in case["inputs"])
        parts = [
            each["text"]
            if "text" in each
            else {"type": "image", "image": (self.folder / each["image"]).read_bytes()}
            for each in case["inputs"]
        ]
        inputs = {"messages": [{"role": "user", "content": [part]} for part in parts]}
        params = {"think": given["think"]}
        if given["understanding_output"]:
            return (
                "chat",
                inputs,
                params | {"max_tokens": given["max_think_token_n"], "logprobs": 20},
            )
        params |= {
            key: value
            for key, value in given.items()
            if key.startswith("cfg_") or key == "timestep_shift"
        }
        params |= {
            "steps": given["num_timesteps"] - 1,
            "max_tokens": given.get("max_think_token_n", 2) - 1,
        }
        params |= {} if images else {"size": given["image_shapes"][::-1]}
        height, width = case["output_hw"]
        noises = [self.tensor(name, f"image{n}.vae_noise") for n in range(images)]
        start = self.tensor(name, "init_noise").reshape(height // 16, width // 16, 64)
        noise = [*(each.reshape(each.shape[-3:]) for each in noises), start]
        return "edit" if images else "draw", inputs | {"noise": noise}, params

    def assert_matches(self, name, outputs):
        """`outputs` has the list of items for each name."""
        case = self.cases[name]
        text = "".join(outputs["text"])
        if case["params"]["understanding_output"]:
            (usage,) = outputs["usage"]
            first = outputs["logprobs"][0][0]["top_logprobs"]
            ended = case["stopped_by"] == "eos"
            assert usage["token_ids"] == case["greedy_ids"][: -1 if ended else None]
            assert text == case["text"] if ended else text.startswith(case["text"].rstrip("\ufffd"))
            assert usage["prompt_tokens"] == case["contexts"]["main"]["kv_len"] + 1
            best = (
                torch.from_numpy(self.tensor(name, "first_logits"))
                .flatten()
                .log_softmax(0)
                .topk(20)
                .values
            )
            np.testing.assert_allclose([each["logprob"] for each in first], best, atol=1e-4, rtol=0)
            return
        assert text == case.get("text", "")
        assert outputs["usage"][0]["prompt_tokens"] == case["contexts"]["main"]["kv_len"]
        assert [each["step"] for each in outputs["progress"]] == list(
            range(1, len(case["guided_steps"]) + 1)
        )
        (latent,) = outputs["latent"]
        (image,) = outputs["image"]
        np.testing.assert_allclose(
            latent.reshape(-1, 64), self.tensor(name, "final_latent"), atol=1e-4, rtol=0
        )
        np.testing.assert_allclose(image.astype(int), self.tensor(name, "image"), atol=1, rtol=0)


class Studio(Stage):
    def __init__(self, golden, path, device="cpu", follower=None):
        super().__init__(path, device, follower)
        self._golden = golden

    def begin(self, name, **changes):
        task, inputs, params = self._golden.request(name)
        return self.start(task, inputs, params | changes)

    def check(self, *names):
        for name, outputs in zip(names, self.ask(*map(self._golden.request, names)), strict=True):
            self._golden.assert_matches(name, outputs)
