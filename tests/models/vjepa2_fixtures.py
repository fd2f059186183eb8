"""V-JEPA 2-AC's golden cases, which Meta's code gave on a tiny checkpoint, as requests."""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

TINY = Path(__file__).parent / "data/vjepa2_ac"
CEM_NAMES = {
    "rollout": "horizon",
    "samples": "samples",
    "topk": "elites",
    "cem_steps": "rounds",
    "maxnorm": "max_move",
}
CEM_NAMES |= {"momentum_mean": "mean_momentum", "momentum_mean_gripper": "gripper_mean_momentum"}
CEM_NAMES |= {"momentum_std": "spread_momentum", "momentum_std_gripper": "gripper_spread_momentum"}


def close(ours, theirs):
    assert np.shape(ours) == np.shape(theirs)
    np.testing.assert_allclose(ours, theirs, atol=1e-4, rtol=0)


class Golden:
    def __init__(self, folder):
        self.folder = Path(folder).resolve()
        self.cases = json.loads((self.folder / "cases.json").read_text())["cases"]
        self.served = [name for name, case in self.cases.items() if case["kind"] != "pose"]
        self._tensors = load_file(self.folder / "cases.safetensors")

    def tensors(self, name):
        return {what: self._tensors[f"{name}.{what}"] for what in self.cases[name]["tensors"]}

    def request(self, name):
        case = self.cases[name]
        given = self.tensors(name)
        inputs = {"frames": given["frames"], "goal": given["goal_frame"]}
        if case["kind"] == "cem":
            params = {ours: case[theirs] for theirs, ours in CEM_NAMES.items()}
            return "plan", inputs | {"states": given["state"], "noise": given["noise"]}, params
        states = given["states"] if case["states"] == "given" else given["states"][:, :1]
        return (
            "rollout",
            inputs | {"states": states, "actions": given["actions"]},
            {"horizon": case["horizon"]},
        )

    def assert_matches(self, name, outputs):
        expected = self.tensors(name)
        if "plan" in expected:
            close(outputs["energy"], expected["energy"])
            close(outputs["plan"], [expected["plan"]])
            return close(outputs["action"], expected["plan"][:1])
        close(np.stack(outputs["energy"], 1), expected["energy"])
        if "latents" in expected:
            return close(np.stack(outputs["latent"], 1), expected["latents"])
        return close(outputs["latent"][-1], expected["final_latent"])

    def check(self, stage, *names):
        for name, outputs in zip(names, stage.ask(*map(self.request, names)), strict=True):
            self.assert_matches(name, outputs)
