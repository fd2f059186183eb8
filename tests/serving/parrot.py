"""A model that starts in a moment and misbehaves on request, for testing what surrounds a model."""

import itertools
import os

import torch

from streamflow.graph import Loop, Node, Turn, Walk, op
from streamflow.model import AudioKind, Component, Kind, Model, NodeSettings, Params, Task, TextKind


class ParrotSettings(NodeSettings):
    broken: bool = False


class SpeakParams(Params):
    voice: str | None = None


class Parrot(Component):
    Settings = ParrotSettings

    def __init__(self, setup):
        if setup.settings.broken:
            raise OSError("the parrot is no more")
        self.tones = itertools.count()

    @op()
    def echo(self, call, value):
        return value

    @op()
    def tone(self, call, text):
        next(self.tones)
        # By then backpressure has made sure that the first tones have left the server.
        if call.index == 200 and text == "fail":
            raise ValueError("a sore throat")
        if text == "die":
            os._exit(3)
        return torch.full((2400,), 0.25)

    @op()
    def tally(self, call, _):
        """How many tones were made since the last time of asking."""
        count = next(self.tones)
        self.tones = itertools.count()
        return count


ear = Node("ear", Parrot)
beak = Node("beak", Parrot)


@Walk
def echo(x):
    return {"y": beak.echo(ear.echo(x))}


@Walk
def speak(text):
    """Tones without end."""
    return {"audio": Loop(lambda text: Turn(ear.echo(text), emit=beak.tone(text)))(text)[1]}


@Walk
def tally(x):
    return {"y": beak.tally(x)}


def task(walk, inputs, outputs, params=Params):
    def choose(request):
        yield walk(**{name: request.input(name) for name in inputs})

    return Task(choose=choose, walks=(walk,), inputs=inputs, outputs=outputs, params=params)


MODEL = Model(
    {
        "echo": task(echo, {"x": Kind()}, {"y": Kind()}),
        "resample": task(echo, {"x": AudioKind(16000, max_seconds=5)}, {"y": AudioKind(16000)}),
        "speak": task(
            speak, {"text": TextKind(max_characters=100)}, {"audio": AudioKind(24000)}, SpeakParams
        ),
        "tally": task(tally, {"x": Kind()}, {"y": Kind()}),
    }
)


def write_topology(folder, extra=""):
    path = folder / "parrot.yaml"
    partitions = "{head: {nodes: ear, worker: one}, mouth: {nodes: beak, worker: two}}"
    path.write_text(f"model: tests.serving.parrot:MODEL\npartitions: {partitions}\n{extra}")
    return path
