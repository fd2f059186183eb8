"""A speech model of integer arithmetic.

It uses both engines, starts in a moment, and misbehaves on request.

Its text is a number of frames, a number that picks the tune, and perhaps a way to misbehave at the
fourth frame. With `hold:PATH` it pauses after 15 frames, for as long as that file exists.
"""

import asyncio
import os
import time

import numpy as np
import torch

from streamflow.checkpoints import Weights
from streamflow.chunk_policies import Ramp
from streamflow.engines import KVShape, offload
from streamflow.graph import Loop, Node, Turn, Walk, op
from streamflow.layers import Embedding
from streamflow.model import AudioKind, Component, EngineSettings, Kind, Model, TextKind
from tests.runtime.toys import sum_of_context
from tests.serving.parrot import SpeakParams, task

RATE = 24000
FRAME = 1200
NOTES = 101
spend = time.sleep


def following(total, length):
    return (total * 7 + length) % NOTES


def expected(text):
    frames, tune, *_ = text.split()
    notes = [int(tune) % NOTES] * 5
    for _ in range(int(frames)):
        notes.append(following(sum(notes), len(notes)))
    return np.repeat(np.array(notes[5:], np.float32) / 128, FRAME)


class DroneSettings(EngineSettings):
    dtype: str = "float32"
    max_batch: int | None = 32
    step_cost: float = 0
    row_cost: float = 0
    broken_if: str = ""
    """The path of a file."""
    loading_while: str = ""
    """The path of a file."""


async def until_removed(path):
    while os.path.exists(path):
        await asyncio.sleep(0.01)


class Part(Component):
    Settings = DroneSettings

    def __init__(self, setup):
        super().__init__(setup)
        if os.path.exists(setup.settings.broken_if):
            raise OSError("the bag is punctured")
        while os.path.exists(setup.settings.loading_while):
            time.sleep(0.01)

    def work(self, rows):
        if seconds := self.settings.step_cost + rows * self.settings.row_cost:
            spend(seconds)


class Mind(Part):
    shardable = True

    def __init__(self, setup):
        super().__init__(setup)
        (weights := Weights(None, torch.float32, setup.device)).shard = setup._tp_group.shard
        self._table = Embedding(weights, NOTES, 2)
        self.engine = setup.autoregressive_engine(self._step, KVShape(1, 1, 2))

    def _step(self, step, values):
        self.work(len(step.last_rows))
        return sum_of_context(step, values) | {
            "joined by the ranks": self._table(values[step.last_rows])
        }

    @op(outputs=3)
    def read(self, call, text):
        frames, tune, *mischief = text.split()
        return [int(tune) % NOTES] * 5, int(frames), "".join(mischief)

    @op(outputs=3)
    def think(self, call, values, context, mischief):
        if call.index == 3 and mischief == "raise":
            values = [NOTES]  # which fails the whole batch
        extended = yield self.engine.extend(context, {"values": values})
        note = following(int(extended.outputs["sum"]), extended.context.length)
        return [note], extended.context, note


class Throat(Part):
    def __init__(self, setup):
        super().__init__(setup)
        self.engine = setup.batched_engine(self._step)

    def _step(self, notes):
        self.work(notes.numel())
        return (notes / 128).repeat_interleave(FRAME, 1)

    @op()
    def sing(self, call, chunk, mischief):
        notes = torch.tensor(chunk.new, dtype=torch.float32)
        if call.index == 4 and mischief.startswith("hold:"):
            yield offload(until_removed, mischief.removeprefix("hold:"))
        match mischief if call.index == 2 or mischief == "fickle" else None:
            case "nan":
                notes[0] = torch.nan
            case "fickle":
                notes += os.getpid() % 9973 / 100
            case "die":
                os._exit(3)
            case "sleep":
                time.sleep(3600)
            case "spin":
                while True:
                    pass
        return (yield self.engine.run(notes))


mind = Node("mind", Mind)
throat = Node("throat", Throat)


def _notes(text):
    def turn(values, context):
        values, context, note = mind.think(values, context, mischief.repeated())
        return Turn((values, context), emit=note)

    prompt, frames, mischief = mind.read(text)
    return Loop(turn, limit=frames)(prompt, None)[2], mischief


@Walk
def speak(text):
    notes, mischief = _notes(text)
    return {"audio": throat.sing(notes.chunked(Ramp(1, 8)), mischief.repeated()).buffered(4)}


@Walk
def compose(text):
    return {"notes": _notes(text)[0]}


MODEL = Model(
    {
        "speak": task(speak, {"text": TextKind()}, {"audio": AudioKind(RATE)}, SpeakParams),
        "compose": task(compose, {"text": TextKind()}, {"notes": Kind()}),
    }
)


def write_topology(folder, mind="", throat="", rest=""):
    """`mind` and `throat` are more keys for those partitions."""
    (path := folder / "drone.yaml").write_text(
        "model: tests.operations.drone:MODEL\npartitions:\n"
        f"  head: {{nodes: mind, worker: one, {mind}}}\n  neck: "
        f"{{nodes: throat, worker: two, {throat}}}\n{rest}"
    )
    return path
