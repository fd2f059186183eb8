"""The nodes between pixels and latent tokens."""

from collections.abc import Generator, Iterator
from typing import Any, ClassVar

import torch
from pydantic import Field
from torch import Tensor

from streamflow import StreamflowError
from streamflow.engines import Job
from streamflow.graph import Items, op
from streamflow.model import Call, Component, Dtype, Memory, NodeSettings, Setup

from . import autoencoder
from .checkpoint import CHECKPOINT, LATENT_WIDTH, load_part


class VaeSettings(NodeSettings):
    dtype: Dtype = "float32"
    # One large image takes gigabytes while it runs, which a graph would hold for good.
    max_batch: int | None = Field(1, ge=1)
    cuda_graphs: bool = False


class _VaeNode(Component):
    Settings = VaeSettings
    checkpoints = (CHECKPOINT,)
    part: ClassVar[str]
    network: ClassVar[type[Any]]

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.engine = setup.batched_engine(load_part(setup, self.part, self.network))

    @classmethod
    def estimate(cls, setup: Setup) -> Memory:
        load_part(setup, cls.part, cls.network)
        return setup.memory()


class VaeEncoder(_VaeNode):
    part = "vae_encoder"
    network = autoencoder.Encoder

    def warm_up(self) -> Iterator[Job]:
        pixels = torch.zeros(32, 32, 3, dtype=torch.uint8)
        noise = torch.zeros(LATENT_WIDTH // 4, 4, 4)
        yield self.engine.run(pixels, noise)

    @op()
    def encode(self, call: Call, pixels: Tensor, noise: Tensor) -> Generator[Job, Tensor, Tensor]:
        return (yield self.engine.run(pixels, noise))


class VaeDecoder(_VaeNode):
    part = "vae_decoder"
    network = autoencoder.Decoder

    def warm_up(self) -> Iterator[Job]:
        yield self.engine.run(torch.zeros(2, 2, LATENT_WIDTH))

    @op(outputs=3)
    def decode(
        self, call: Call, to_decode: dict[str, Any]
    ) -> Generator[Any, Any, tuple[Any, Any, Any]]:
        """Emits a preview, or else the final image and its latent."""
        pixels, finite = yield self.engine.run(to_decode["latent"])
        pixels = self.engine.fetch(pixels)
        latent = self.engine.fetch(to_decode["latent"])
        finite = self.engine.fetch(finite)
        if not (yield finite):
            raise StreamflowError("The image is not finite.")
        if to_decode["final"]:
            return Items(), pixels.value, latent.value
        return pixels.value, Items(), Items()
