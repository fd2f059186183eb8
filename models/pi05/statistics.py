"""The statistics with which a checkpoint's states and actions were normalised."""

from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError
from safetensors.torch import load_file

from streamflow import CheckpointError
from streamflow.checkpoints import read_json

_ADVICE = (
    "Set `nodes.robot.statistics` to openpi's norm_stats.json for your robot, "
    "or serve a lerobot fine-tune that has its own. "
    "If clients normalise for themselves, set it to `none`."
)
_BOUNDS = {"QUANTILES": ("q01", "q99"), "QUANTILE10": ("q10", "q90"), "MIN_MAX": ("min", "max")}
_KNOWN_STEPS = {
    "to_batch_processor",
    "pi05_prepare_state_tokenizer_processor_step",
    "tokenizer_processor",
    "absolute_actions_processor",
    "relative_actions_processor",
    "device_processor",
    "rename_observations_processor",
    "normalizer_processor",
    "unnormalizer_processor",
}

Range = list[list[float]]
"""For each dimension, the value that becomes -1, and how far above it is the one that becomes 1."""


class Statistics(NamedTuple):
    state: Range | None
    """None if values are used as they are."""
    action: Range | None
    source: Literal["lerobot", "openpi"] | None = None
    """None if clients normalise."""
    asset: str | None = None
    """The name of the folder that holds openpi's statistics."""


def lerobot_steps(folder: Path, which: str) -> dict[str, dict[str, Any]]:
    """Returns the steps of lerobot's `pre` or `post` processor by name. Refuses unknown ones."""
    listed = read_json(folder / f"policy_{which}processor.json").get("steps", ())
    steps = {str(step.get("registry_name") or step.get("class")): step for step in listed}
    for name, step in steps.items():
        if name not in _KNOWN_STEPS and step.get("config", {}).get("enabled", True):
            raise CheckpointError(
                f"{folder} has the processor step `{name}`, which is not supported."
            )
    return steps


def read_statistics(folder: Path, chosen: str | None) -> Statistics:
    if chosen == "none":
        return Statistics(None, None)
    if chosen:
        path = folder / Path(chosen).expanduser()
        return _from_openpi(path / "norm_stats.json" if path.is_dir() else path)

    found = sorted(folder.glob("assets/**/norm_stats.json"))
    if len(found) > 1:
        names = ", ".join(str(path.parent.relative_to(folder)) for path in found)
        raise CheckpointError(
            f"{folder} has several statistics. Set `nodes.robot.statistics` to one of: {names}."
        )
    if found:
        return _from_openpi(found[0])

    normalizer = lerobot_steps(folder, "pre").get("normalizer_processor", {})
    unnormalizer = lerobot_steps(folder, "post").get("unnormalizer_processor", {})
    state = _from_lerobot(folder, normalizer, "STATE", "observation.state")
    action = _from_lerobot(folder, unnormalizer, "ACTION", "action")
    return Statistics(state, action, "lerobot")


def _from_openpi(path: Path) -> Statistics:
    def range_of(name: str) -> Range:
        try:
            quantiles = stored["norm_stats"][name]
            low = np.array(quantiles["q01"], np.float64)
            high = np.array(quantiles["q99"], np.float64)
            used = np.flatnonzero((low != 0) | (high != 0)).max() + 1  # the rest is padding
            return _checked(path, low[:used], (high - low + 1e-6)[:used])
        except (KeyError, TypeError, ValueError, IndexError):
            raise CheckpointError(f"{path} has no usable q01 and q99 for `{name}`.") from None

    stored = read_json(path)
    if not stored:
        raise CheckpointError(f"There is no {path}. {_ADVICE}")
    return Statistics(range_of("state"), range_of("actions"), "openpi", path.parent.name)


def _from_lerobot(folder: Path, step: dict[str, Any], kind: str, key: str) -> Range | None:
    config = step.get("config", {})
    modes = config.get("norm_map", {})
    eps = config.get("eps", 1e-8)
    if modes.get("VISUAL", "IDENTITY") != "IDENTITY":
        raise CheckpointError(
            f"{folder} normalises images by {modes['VISUAL']}, which is not supported."
        )
    mode = modes.get(kind, "QUANTILES")
    if mode == "IDENTITY":
        return None
    if mode not in (*_BOUNDS, "MEAN_STD"):
        raise CheckpointError(f"{folder} normalises by {mode}, which is not supported.")
    names = [f"{key}.{name}" for name in _BOUNDS.get(mode, ("mean", "std"))]
    try:
        stored = load_file(folder / step["state_file"])
        first, second = (stored[name].double().flatten().numpy() for name in names)
    except (KeyError, OSError, SafetensorError):
        raise CheckpointError(
            f"{folder} has no statistics {' and '.join(names)}. {_ADVICE}"
        ) from None
    if mode == "MEAN_STD":
        return _checked(folder, first - second - eps, 2 * (second + eps))
    return _checked(folder, first, np.where(second == first, eps, second - first))


def _checked(source: Path, low: NDArray[np.float64], span: NDArray[np.float64]) -> Range:
    if not (np.isfinite([low, span]).all() and (span > 0).all()):
        raise CheckpointError(
            f"The statistics in {source} are not finite, or have a range that runs backwards."
        )
    return [low.tolist(), span.tolist()]
