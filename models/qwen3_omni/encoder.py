"""What the two encoders share: a client sends earlier turns' media again, and they need not be
encoded again.
"""

from collections import OrderedDict
from collections.abc import Generator
from typing import Any

from pydantic import Field
from torch import Tensor

from streamflow.engines import Job
from streamflow.graph import op
from streamflow.model import Call, Component, Dtype, NodeSettings, Setup

from .checkpoint import CHECKPOINT


class EncoderSettings(NodeSettings):
    dtype: Dtype = "checkpoint"
    cache_megabytes: int = Field(256, ge=0)


class Encoder(Component):
    checkpoints = (CHECKPOINT,)
    shardable = True

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._recent: OrderedDict[bytes, Tensor] = OrderedDict()
        self._bytes = 0

    def rows_of(self, data: Tensor) -> Generator[Job, Any, Tensor]:
        raise NotImplementedError

    @op()
    def encode(
        self, call: Call, media: dict[bytes, Tensor]
    ) -> Generator[Job, Any, dict[bytes, Tensor]]:
        """From data by key to rows by key."""
        encoded = {}
        for key, data in media.items():
            encoded[key] = (
                self._recent[key] if key in self._recent else (yield from self.rows_of(data))
            )
            self._remember(key, encoded[key])
        return encoded

    def _remember(self, key: bytes, rows: Tensor) -> None:
        self._bytes += 0 if key in self._recent else rows.nbytes
        self._recent[key] = rows
        self._recent.move_to_end(key)
        while self._bytes > self.settings.cache_megabytes << 20:
            self._bytes -= self._recent.popitem(last=False)[1].nbytes
