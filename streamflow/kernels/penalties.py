"""The repetition penalty."""

import torch
from torch import Tensor

from .choice import fusable


@fusable
def penalise(logits: Tensor, ids: Tensor, penalty: Tensor) -> Tensor:
    """Returns the logits in float32, with each row's `ids` made less likely by its `penalty`.

    `ids` is [rows, width], and may repeat. -1 stands for a row's first id. `penalty` is [rows, 1].
    """
    logits = logits.float()
    ids = torch.where(ids < 0, ids[:, :1], ids)
    seen = logits.gather(1, ids)
    return logits.scatter(1, ids, torch.where(seen > 0, seen / penalty, seen * penalty))
