"""A speech model for the simulated GPU, whose steps cost the device much and the host next to
nothing.

Its text is a number of pieces and perhaps a way to misbehave at the second. A second node counts,
on its own stream.
"""

import os
import time

import torch
import triton

from streamflow.graph import Items, Node, Walk, op
from streamflow.kernels import choice
from streamflow.model import AudioKind, Component, Kind, Model, Task, TextKind
from tests.serving.parrot import SpeakParams, task

from .simulator import CYCLES_PER_SECOND

RATE = 24000
PIECE = 4800
STEP_SECONDS = 0.04
STEP_LIMIT = 3


class Siren(Component):
    def __init__(self, setup):
        super().__init__(setup)
        self.engine = setup.batched_engine(self._step)
        self._compiled = set()

    def warm_up(self):
        yield self.engine.run(torch.zeros(PIECE))

    def _step(self, samples):
        kernels = choice.active
        if kernels.compare and os.environ.get("KERNELS_CRASH"):
            os._exit(3)
        if (samples.shape[1] != PIECE or kernels.fused == "triton") and (
            samples.shape,
            kernels,
        ) not in self._compiled:
            self._compiled.add((samples.shape, kernels))
            # `verify` turns kernels on before graphs, so then only Triton can tell.
            if kernels.compare:
                triton.knobs.runtime.jit_cache_hook(key="")
            time.sleep(2 * STEP_LIMIT)
        torch.cuda._sleep(int(STEP_SECONDS * CYCLES_PER_SECOND))
        return samples + 0.25

    @op()
    def read(self, call, text):
        count, *mischief = text.split()
        return Items("".join(mischief) if index == 1 else "" for index in range(int(count)))

    @op()
    def sound(self, call, mischief):
        if mischief == "hang":
            torch.cuda._sleep(3600 * CYCLES_PER_SECOND)
        samples = yield self.engine.run(torch.zeros(PIECE + (mischief == "compile")))
        return (yield self.engine.fetch(samples[:PIECE]))


siren = Node("siren", Siren)
counter = Node("counter", Siren)


@Walk
def speak(text):
    return {"audio": siren.sound(siren.read(text))}


@Walk
def count(text):
    return {"pieces": counter.sound(counter.read(text))}


def _count(request):
    yield count(text=request.input("text"))


MODEL = Model(
    {
        "speak": task(speak, {"text": TextKind()}, {"audio": AudioKind(RATE)}, SpeakParams),
        "count": Task(
            choose=_count,
            walks=(count,),
            inputs={"text": TextKind()},
            outputs={"pieces": Kind()},
            examples=[({"text": "2"}, {})],
        ),
    }
)


def write_topology(folder, kernels="auto"):
    (path := folder / "siren.yaml").write_text(
        "model: tests.gpu.siren:MODEL\n"
        "partitions: {speech: {nodes: siren, device: cuda}, counting: {nodes: counter, device: "
        "cuda}}\n"
        f"workers: {{'cuda:0': {{step_seconds: {STEP_LIMIT}}}}}\n"
        f"nodes: {{siren: {{max_batch: 1}}, counter: {{max_batch: 1, kernels: {kernels}}}}}\n"
    )
    return path
