"""Which of a checkpoint's actions are offsets from the state.

A bad guess would move an arm, so none is made.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from streamflow import CheckpointError

from .checkpoint import Config
from .settings import RobotSettings
from .statistics import Statistics, lerobot_steps

_JOINTS = {
    "droid": [0, 1, 2, 3, 4, 5, 6],
    "libero": [0, 1, 2, 3, 4, 5],
    "aloha": [0, 1, 2, 3, 4, 5, 7, 8, 9, 10, 11, 12],
}
"""The dimensions that openpi makes relative, if it makes any. Grippers are never relative."""
_ACTION_SIZES = {"droid": 8, "libero": 7, "aloha": 14}
_ROBOT_OF_ASSET = {"droid": "droid", "libero": "libero", "trossen": "aloha"}
_ROBOT_OF_FIELD = {
    "action_space": "droid",
    "extra_delta_transform": "libero",
    "use_delta_joint_actions": "aloha",
}
_COMMON_FIELDS = {"repo_id", "assets", "base_config"}
# A member of openpi's DroidActionSpace is pickled by name or by value, depending on the version of
# Python.
_DROID_IS_RELATIVE = {"JOINT_POSITION": True, 1: True, "JOINT_VELOCITY": False, 2: False}

_ADVICE = {
    "droid": (
        f"{_JOINTS['droid']} if it was trained on joint positions, "
        "or to [] if on velocities, as pi05_droid was"
    ),
    "libero": f"{_JOINTS['libero']} if it was trained with `extra_delta_transform`, or else to []",
    "aloha": f"{_JOINTS['aloha']} if it was trained with `use_delta_joint_actions`, or else to []",
    None: (
        "the dimensions from which the state was subtracted in training, "
        "or to [] if there were none"
    ),
}


class ActionSpace(NamedTuple):
    robot: str | None
    """None if each observation's keys decide."""
    relative: list[int]
    """The dimensions to which the state is added."""
    adapt_aloha: bool


def read_action_space(
    config: Config, statistics: Statistics, settings: RobotSettings
) -> ActionSpace:
    """Takes the action space from the topology's settings, or else from the checkpoint.

    Raises CheckpointError if neither gives it.
    """
    trained_for = _robot_trained_for(config, statistics)
    robot = settings.robot or trained_for
    # The client scales the actions, and only then can the state be added.
    if statistics.source is None:
        return ActionSpace(robot, list(settings.relative_actions or ()), bool(settings.adapt_aloha))

    relative: Sequence[int] | None = settings.relative_actions
    if relative is None:
        relative = _recorded_relative(config, statistics, trained_for, settings.adapt_aloha)
    if relative is None:
        advice = _ADVICE.get(robot, _ADVICE[None])
        raise CheckpointError(
            f"{config.folder} does not record its action space, "
            "and the wrong one would move a robot wrongly. "
            f"Set `nodes.robot.relative_actions` in the topology to {advice}."
        )
    sizes = [len(known[0]) for known in (statistics.state, statistics.action) if known]
    if relative and sizes and max(relative) >= min(sizes):
        raise CheckpointError(
            f"The action's dimension {max(relative)} cannot be relative: "
            f"the state and the actions of {config.folder} have only {min(sizes)} in common. "
            "Correct `nodes.robot.relative_actions`."
        )

    adapt_aloha = settings.adapt_aloha
    if adapt_aloha is None:
        adapt_aloha = _recorded_adaptation(config, statistics, robot)
    return ActionSpace(robot, sorted(set(relative)), adapt_aloha)


def _action_size(statistics: Statistics) -> int | None:
    return len(statistics.action[0]) if statistics.action else None


def _robot_trained_for(config: Config, statistics: Statistics) -> str | None:
    """Recognises the robot by a field that only its data config in openpi has.

    A config that was copied for another robot may keep the field, so the action size must fit too.
    """
    for field, robot in _ROBOT_OF_FIELD.items():
        if field in config.training_data:
            return robot if _action_size(statistics) in (None, _ACTION_SIZES[robot]) else None
    return _ROBOT_OF_ASSET.get(statistics.asset or "")


def _recorded_relative(
    config: Config, statistics: Statistics, robot: str | None, adapt_aloha: bool | None
) -> list[int] | None:
    processor = lerobot_steps(config.folder, "pre").get("relative_actions_processor", {})
    step = processor.get("config", {})
    if step.get("enabled"):
        return _lerobot_relative(config.folder, step, _action_size(statistics))
    if config.keys.get("use_relative_actions"):  # its config and its processor disagree
        return None
    if statistics.source == "lerobot":
        return []
    if robot is None:
        return None
    if config.training:
        is_relative = _trained_relative(config, robot)
    else:
        is_relative = _published_relative(statistics, robot, adapt_aloha)
    if is_relative is None:
        return None
    return _JOINTS[robot] if is_relative else []


def _lerobot_relative(folder: Path, step: dict[str, Any], size: int | None) -> list[int]:
    """Returns every dimension but those whose names contain an excluded word."""
    names = [str(name).lower() for name in step.get("action_names") or ()]
    excluded = [str(word).lower() for word in step.get("exclude_joints") or () if word]
    size = size or len(names)
    if not size:
        raise CheckpointError(
            f"{folder} does not say how many actions it has. Set `nodes.robot.relative_actions`."
        )
    absolute = {index for index, name in enumerate(names) if any(word in name for word in excluded)}
    return [index for index in range(size) if index not in absolute]


def _trained_relative(config: Config, robot: str) -> bool | None:
    data = config.training_data
    for flag in ("use_delta_joint_actions", "extra_delta_transform"):
        if flag in data:
            return bool(data[flag])
    if "action_space" in data:
        member = getattr(data["action_space"], "arguments", ())
        return _DROID_IS_RELATIVE.get(member[-1]) if member else None
    # This config's class has no field of its own, so only its name tells it from a user's class.
    is_droid_finetune = config.training.get("name") == "pi05_droid_finetune"
    if robot == "droid" and is_droid_finetune and set(data) <= _COMMON_FIELDS:
        return False
    return None


def _published_relative(
    statistics: Statistics, robot: str, adapt_aloha: bool | None
) -> bool | None:
    """A converted checkpoint has only its statistics, which are named after the robot.

    openpi's pi0.5 configs use `droid` for both of its action spaces, and `trossen` and `libero` for
    one each. In those two the model gives small moves either way, so a range that does not span
    zero shows some other training.
    """
    if robot == "droid" or statistics.action is None:
        return None
    if _action_size(statistics) != _ACTION_SIZES[robot]:
        return None
    low, span = statistics.action
    if not all(low[joint] < 0 < low[joint] + span[joint] for joint in _JOINTS[robot]):
        return None
    if robot == "libero":
        return False
    return None if adapt_aloha is False else True


def _recorded_adaptation(config: Config, statistics: Statistics, robot: str | None) -> bool:
    if "adapt_to_pi" in config.training_data:
        return bool(config.training_data["adapt_to_pi"])
    could_be_aloha = robot in (None, "aloha") and _action_size(statistics) == _ACTION_SIZES["aloha"]
    if statistics.source == "lerobot" or not could_be_aloha:
        return False
    if statistics.asset == "trossen":  # these statistics are of adapted joints
        return True
    raise CheckpointError(
        f"{config.folder} does not record whether it was trained with openpi's `adapt_to_pi`, "
        "which turns some of ALOHA's joints the other way. "
        "Set `nodes.robot.adapt_aloha` in the topology to true or false."
    )
