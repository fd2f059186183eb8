"""A model whose nodes do nothing, so that all the time which it takes is the runtime's."""

import torch

from streamflow.engines import DecodeRule, Decoding, KVShape
from streamflow.graph import Loop, Node, Turn, Walk, op
from streamflow.model import Component, EngineSettings, Kind, Model, Task, decode_op


class Idler(Component):
    Settings = EngineSettings

    def __init__(self, setup):
        self.engine = setup.autoregressive_engine(self._step, KVShape(1, 1, 2))

    def _step(self, step, ids):
        return {"token": torch.zeros_like(step.last_rows)}

    @op()
    def echo(self, call, value):
        return value

    @op(outputs=3)
    def think(self, call, ids, context):
        extended = yield self.engine.extend(context, {"ids": ids}, keys=ids)
        token = extended.sampled.item()
        return [token], extended.context, token.map(bool)

    @op()
    def begin(self, call, turns):
        return Decoding({"ids": [0]}, keys=[0])

    @decode_op
    def decode(self):
        return DecodeRule(self.engine, end_ids=[1])

    @op()
    def count(self, call, state):
        return state.turns


near = Node("near", Idler)
far = Node("far", Idler)


@Walk
def turn(turns):
    return {"last": Loop(lambda value: Turn(near.echo(value)), limit=turns)(0)}


@Walk
def hop(turns):
    return {"last": Loop(lambda value: Turn(far.echo(near.echo(value))), limit=turns)(0)}


@Walk
def step(turns):
    def token(state):
        state, _, stop = near.decode(state)
        return Turn(state, stop=stop)

    return {"last": near.count(Loop(token, limit=turns)(near.begin(turns)))}


@Walk
def general_step(turns):
    def token(ids, context):
        ids, context, stop = near.think(ids, context)
        return Turn((ids, context), stop=stop)

    return {"last": near.echo(Loop(token, limit=turns)([0], None)[0])}


def _task(walk):
    def choose(request):
        yield walk(turns=request.input("turns"))

    return Task(choose=choose, walks=(walk,), inputs={"turns": Kind()}, outputs={"last": Kind()})


MODEL = Model({walk.name: _task(walk) for walk in (turn, hop, step, general_step)})
