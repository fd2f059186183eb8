"""A pose is x, y and z, three Euler angles about fixed axes, and the gripper's closure.

An action is a change in it.
"""

import torch
from torch import Tensor

POSE = 7


def _rotation(angles: Tensor) -> Tensor:
    """Returns the matrix that rotates about x, then y, then z."""
    cx, cy, cz = angles.cos().unbind(-1)
    sx, sy, sz = angles.sin().unbind(-1)
    rows = (
        (cz * cy, cz * sy * sx - sz * cx, cz * sy * cx + sz * sx),
        (sz * cy, sz * sy * sx + cz * cx, sz * sy * cx - cz * sx),
        (-sy, cy * sx, cy * cx),
    )
    return torch.stack([torch.stack(row, -1) for row in rows], -2)


def _angles(r: Tensor) -> Tensor:
    """Returns the Euler angles of the rotation matrix `r`."""
    level = torch.hypot(r[..., 0, 0], r[..., 1, 0])
    locked = level < 1e-7  # pointing straight up or down, x and z are one axis
    locked_x = torch.atan2(-r[..., 1, 2], r[..., 1, 1])
    x = torch.where(locked, locked_x, torch.atan2(r[..., 2, 1], r[..., 2, 2]))
    y = torch.atan2(-r[..., 2, 0], level)
    z = torch.where(locked, 0, torch.atan2(r[..., 1, 0], r[..., 0, 0]))
    return torch.stack((x, y, z), -1)


def moved(pose: Tensor, action: Tensor) -> Tensor:
    pose, action = torch.broadcast_tensors(pose.double(), action.double())
    total = pose + action
    turned = _angles(_rotation(action[..., 3:6]) @ _rotation(pose[..., 3:6]))
    return torch.cat((total[..., :3], turned, total[..., 6:].clamp(0, 1)), -1)
