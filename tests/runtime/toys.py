"""A component of integer arithmetic, which reaches both engines and whose results are exact."""

import torch

from streamflow import RequestError
from streamflow.engines import KVShape
from streamflow.graph import Items, Node, op
from streamflow.model import Component, EngineSettings

MODULUS = 101
WIDE = 600  # a row of this many int64 is too large to ride in a frame


class ToySettings(EngineSettings):
    kv_cache_tokens: int = 48
    prefill_tokens: int = 5


def sum_of_context(step, values):
    """With zero queries, attention is the mean of the values so far."""
    entries = values.float().view(-1, 1, 1).expand(-1, 1, 2)
    mean = step.attend(0, torch.zeros_like(entries), entries, entries)[:, 0]
    return {"sum": (mean * (step.positions + 1)).index_select(0, step.last_rows).round()}


class Toy(Component):
    Settings = ToySettings

    def __init__(self, setup):
        super().__init__(setup)
        self.fired = 0
        self.squarer = setup.batched_engine(lambda x: x * x % MODULUS)
        self.summer = setup.autoregressive_engine(sum_of_context, KVShape(1, 1, 2))

    @op()
    def add(self, call, x, y):
        self.fired += 1
        return (x + y) % MODULUS

    @op()
    def square(self, call, x):
        return int((yield self.squarer.run(torch.tensor(x))))

    @op()
    def squares(self, call, values):
        return list(map(int, (yield [self.squarer.run(torch.tensor(x)) for x in values])))

    @op()
    def burst(self, call, x):
        return Items(range(x, x + x % 4))

    @op()
    def rows(self, call, x):
        return torch.arange(x, x + x % 4)[:, None].expand(-1, WIDE)

    @op()
    def weigh(self, call, chunk):
        return (
            sum(
                (index + 1) * int(torch.as_tensor(item).max())
                for index, item in enumerate(chunk.items)
            )
            % MODULUS
        )

    @op()
    def total(self, call, items):
        return (len(items) + sum(items)) % MODULUS

    @op()
    def running_sum(self, call, x):
        call.state["sum"] = (call.state.get("sum", 0) + x) % MODULUS
        return call.state["sum"]

    @op()
    def take(self, call, x, count):
        if call.index + 1 == count:
            call.finish()
        return x

    @op()
    def remainder(self, call, x, divisor):
        return x % divisor

    @op()
    def divisible(self, call, x, divisor):
        return self.squarer.fetch(torch.tensor(x)).map(lambda x: int(x) % divisor == 0)

    @op(outputs=2)
    def remember(self, call, x, context):
        values = [x] * (1 + x % 7)
        extended = yield self.summer.extend(context, {"values": values}, keys=values)
        return int(extended.outputs["sum"]) % MODULUS, extended.context

    @op()
    def misbehave(self, call, how):
        match how:
            case "refuse":
                raise RequestError("No, thank you.", "x")
            case "raise":
                raise KeyError("oops")
            case "unsendable":
                return [torch.zeros(2000), object()]
        return how

    @op()
    def size_of(self, call, chunk):
        if call.index == 4:
            call.finish()
        return len(chunk.new)


NODES = a, b, c, d = [Node(name, Toy) for name in "abcd"]
