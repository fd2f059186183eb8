"""From what a robot sends to the model's inputs, and from the model's actions to the robot's.

It runs in the front process.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from streamflow import RequestError

from ..common.arrays import numbers, pixels, resized
from .statistics import Range

ALOHA_RESET_POSE = [0, -1.5, 1.5, 0, 0, 0]
MAX_TASK_LENGTH = 4096

Vector = NDArray[np.float64]

_GRIPPERS = [6, 13]
_ALOHA_SIGNS = np.array([1, -1, -1, 1, 1, 1, 1] * 2)


class Conventions(NamedTuple):
    """How a checkpoint expects observations and actions. The front gets it as a fact."""

    robot: str | None
    """None if the observation's keys decide."""
    is_openpi: bool
    state: Range | None
    action: Range | None
    cameras: list[str]
    renamed: dict[str, str]
    state_in_prompt: bool | None
    pad_state: bool
    adapt_aloha: bool
    relative_actions: list[int]
    default_prompt: str | None


class _Layout(NamedTuple):
    """The keys of one kind of robot's observations."""

    state: dict[str, int | None]
    """The state's keys in order, and the size of each."""
    cameras: list[str]
    required_cameras: int
    actions: int | None


_LAYOUTS = {
    "droid": _Layout(
        state={"observation/joint_position": 7, "observation/gripper_position": 1},
        cameras=["observation/exterior_image_1_left", "observation/wrist_image_left"],
        required_cameras=2,
        actions=8,
    ),
    "libero": _Layout(
        state={"observation/state": 8},
        cameras=["observation/image", "observation/wrist_image"],
        required_cameras=2,
        actions=7,
    ),
    "aloha": _Layout(
        state={"state": 14},
        cameras=["images.cam_high", "images.cam_left_wrist", "images.cam_right_wrist"],
        required_cameras=1,
        actions=14,
    ),
    "lerobot": _Layout(
        state={"observation.state": None},
        cameras=[],
        required_cameras=0,
        actions=None,
    ),
}


@dataclass(frozen=True)
class Observation:
    cameras: Tensor
    """[cameras, 3, size, size], from -1 to 1."""
    prompt: list[str]
    """Pieces that are tokenised apart."""
    state: Vector
    conventions: Conventions
    action_size: int
    is_adapted: bool

    def for_robot(self, normalised: Tensor) -> NDArray[np.float32]:
        """Converts the model's actions to the robot's units and conventions."""
        actions = normalised[:, : self.action_size].double().numpy()
        if self.conventions.action:
            low, span = np.array(self.conventions.action)
            actions = (actions + 1) / 2 * span + low
        joints = self.conventions.relative_actions
        actions[:, joints] += self.state[joints]
        if self.is_adapted:
            actions *= _ALOHA_SIGNS
            actions[:, _GRIPPERS] = (actions[:, _GRIPPERS] + 1.1689) / 2.1123
        return actions.astype(np.float32)


def read_observation(value: object, facts: Mapping[str, Any]) -> list[Observation]:
    conventions = Conventions(**facts["conventions"])
    _, width = facts["noise_shape"]
    given = _flattened(value, conventions)
    robot = _robot_of(given, conventions)
    layout = _LAYOUTS[robot]

    state = np.concatenate([_state(given, key, size) for key, size in layout.state.items()])
    action_size = layout.actions
    if action_size is None:
        action_size = len(conventions.action[0]) if conventions.action else width
    _check_size("state", len(state), conventions.state, width)
    _check_size("action", action_size, conventions.action, width)
    if any(not 0 <= joint < min(len(state), action_size) for joint in conventions.relative_actions):
        raise RequestError(
            "The checkpoint's relative actions include a dimension that this robot lacks."
        )
    is_adapted = robot == "aloha" and conventions.adapt_aloha
    if is_adapted:
        state = _from_aloha(state)

    images = _images(given, layout, conventions)
    images = [_letterboxed(image, facts["image_size"], conventions.is_openpi) for image in images]
    prompt = _prompt(given, state, robot, conventions, width)
    return [Observation(torch.stack(images), prompt, state, conventions, action_size, is_adapted)]


def _flattened(value: object, conventions: Conventions) -> dict[str, Any]:
    """Returns the observation under the checkpoint's keys, with nested images as `images.NAME`."""
    if not isinstance(value, dict):
        raise RequestError(f"An observation is a map, not {type(value).__name__}.")
    given = {conventions.renamed.get(key, str(key)): each for key, each in value.items()}
    if isinstance(value.get("images"), dict):
        given |= {f"images.{name}": image for name, image in value["images"].items()}
    return given


def _check_size(what: str, size: int, statistics: Range | None, max_size: int) -> None:
    if statistics:
        fits = size == len(statistics[0])
        expected = str(len(statistics[0]))
    else:
        fits = size <= max_size
        expected = f"at most {max_size}"
    if not fits:
        raise RequestError(
            f"This robot's {what} has {size} numbers, and the checkpoint's has {expected}."
        )


def _robot_of(given: Mapping[str, Any], conventions: Conventions) -> str:
    possible = {
        name: next(iter(each.state))
        for name, each in _LAYOUTS.items()
        if conventions.robot in (name, None)
    }
    for name, key in possible.items():
        if key in given:
            return name
    wanted = " or ".join(f"{key!r} ({name})" for name, key in possible.items())
    raise RequestError(f"The observation has no state. This checkpoint takes it as {wanted}.")


def _state(given: Mapping[str, Any], key: str, size: int | None) -> Vector:
    if key not in given:
        raise RequestError(f"The observation lacks {key!r}.")
    state = np.atleast_1d(numbers(given[key], repr(key)).numpy())
    if state.shape != (size or max(len(state), 1),):
        raise RequestError(
            f"{key!r} must be a vector of {size or 'some'} numbers, not of the shape {state.shape}."
        )
    return state


def _from_aloha(state: Vector) -> Vector:
    """Converts to the joint signs and gripper angles that the model was trained on."""
    state = state * _ALOHA_SIGNS
    linear = 0.01844 + 0.03956 * state[_GRIPPERS]
    with np.errstate(divide="ignore"):
        sine = np.clip((linear**2 + 0.022**2 - 0.036**2) / (0.044 * linear), -1, 1)
    state[_GRIPPERS] = (np.arcsin(sine) - 0.5476) / 1.082
    return state


def _images(given: Mapping[str, Any], layout: _Layout, conventions: Conventions) -> list[Tensor]:
    keys = layout.cameras or conventions.cameras
    allowed = (*keys, "images.cam_low")
    for key in given:
        if key.startswith(("images.", "observation.images.")) and key not in allowed:
            raise RequestError(
                f"The checkpoint has no camera {key!r:.80}. It has {', '.join(keys)}."
            )
    for key in keys[: layout.required_cameras]:
        if key not in given:
            raise RequestError(f"The observation lacks {key!r}.")

    images = [pixels(given[key], repr(key)) for key in keys if key in given]
    if not images:
        raise RequestError(f"The observation has no image. The cameras are {', '.join(keys)}.")
    return images


def _letterboxed(image: Tensor, size: int, as_openpi: bool) -> Tensor:
    """Resizes an image and centres it on black.

    openpi works in bytes and antialiases, and lerobot does neither.
    """
    ratio = max(image.shape[:2]) / size
    height, width = (max(int(edge / ratio), 1) for edge in image.shape[:2])
    if as_openpi:
        scaled = resized(image.byte(), height, width, antialias=True).round()
    else:
        scaled = resized(image, height, width, antialias=False)

    top = (size - height) // 2
    left = (size - width) // 2
    canvas = torch.zeros(size, size, 3)
    canvas[top : top + height, left : left + width] = scaled
    return (canvas / 127.5 - 1).permute(2, 0, 1)


def _task(given: Mapping[str, Any], conventions: Conventions) -> str:
    task = given.get("prompt", given.get("task", conventions.default_prompt))
    if task is None:
        raise RequestError(
            "The observation needs a 'prompt', "
            "since the topology has no `nodes.robot.default_prompt`."
        )
    if isinstance(task, np.ndarray) and task.size == 1:
        task = task.item()
    if isinstance(task, bytes):
        task = task.decode(errors="replace")
    if not (isinstance(task, str) and task.strip() and len(task) <= MAX_TASK_LENGTH):
        raise RequestError(
            f"The observation needs a 'prompt': a text of 1 to {MAX_TASK_LENGTH} characters."
        )
    return task.strip().replace("_", " ").replace("\n", " ")


def _prompt(
    given: Mapping[str, Any], state: Vector, robot: str, conventions: Conventions, width: int
) -> list[str]:
    task = _task(given, conventions)
    with_state = conventions.state_in_prompt
    if with_state is None:
        with_state = not (conventions.is_openpi and robot == "libero")
    if not with_state:
        return [task, "\n"]

    if conventions.state:
        low, span = np.array(conventions.state)
        state = 2 * (state - low) / span - 1
    if conventions.pad_state:
        state = np.pad(state, (0, width - len(state)))
    bins = np.floor((state + 1) * 128).clip(-1, 255).astype(int)
    return [f"Task: {task}, State: {' '.join(map(str, bins))};\nAction: "]
