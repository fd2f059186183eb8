"""The routine of an op: read one item from each input, call the model's method, and write."""

from collections.abc import Callable
from types import GeneratorType
from typing import Any

from ...engines import Later
from ...errors import GraphError
from ...graph import Items
from ...model import Call
from .actors import WAIT, Actor, Routine
from .speculation import Speculated, loop_goes_on

_MAX_FIRINGS_IN_A_ROW = 64

Method = Callable[..., Any]


def run_op(actor: Actor, method: Method, call: Call) -> Routine:
    while not call.finished:
        fired = yield from _fire(actor, method, call)
        if not fired:
            return
        call.index += 1
        # An op that never has to wait must still share the worker.
        if call.index % _MAX_FIRINGS_IN_A_ROW == 0:
            actor.wake()
            yield WAIT


def _fire(actor: Actor, method: Method, call: Call) -> Routine:
    """False if an input has ended."""
    values = yield from actor.read_each(actor.arguments, forward_breaks=True)
    while values is not None:
        while actor.blocked_senders:
            yield WAIT

        if Speculated not in map(type, values):
            outputs = yield from _call(actor, method, call, values)
            for senders, items in zip(actor.ports, outputs, strict=True):
                for sender in senders:
                    sender.write(items)
            return True

        stops = {value.stop for value in values if type(value) is Speculated}
        stop = next((stop for stop in stops if stop.ready), next(iter(stops)))
        # State could not be rolled back, so an op that has any waits for the signal.
        may_speculate = len(stops) == 1 and not stop.ready and not call.state
        if may_speculate and (yield from _fire_speculatively(actor, method, call, values, stop)):
            return True
        values = yield from _resolve(actor, values, stop)
    return False


def _call(actor: Actor, method: Method, call: Call, values: list[Any]) -> Routine:
    """The items for each port."""
    result = method(call, *values)
    if isinstance(result, GeneratorType):
        result = yield from result
    ports = len(actor.ports)
    if ports == 1:
        result = (result,)
    elif not isinstance(result, tuple) or len(result) != ports:
        raise GraphError(f"it has {ports} outputs, and must return a tuple of that length")
    return [list(value.items) if isinstance(value, Items) else [value] for value in result]


def _fire_speculatively(
    actor: Actor, method: Method, call: Call, values: list[Any], stop: Later[Any]
) -> Routine:
    """False if the loop had stopped, in which case the firing has left no trace."""
    actor.pending_stop = stop
    arguments = [value.value if type(value) is Speculated else value for value in values]
    try:
        outputs = yield from _call(actor, method, call, arguments)
        actor.write_speculated(outputs, stop)
    except Exception:
        if (yield from loop_goes_on(stop)):
            raise
    confirmed = yield from loop_goes_on(stop)
    actor.pending_stop = None
    if not confirmed:
        call.state.clear()
        call.finished = False
        return False
    actor.write_confirmed(outputs)
    return True


def _resolve(actor: Actor, values: list[Any], stop: Later[Any]) -> Routine:
    """Waits for `stop`. Items that depended on it become plain values, or give way to the next."""
    confirmed = yield from loop_goes_on(stop)
    arguments = []
    for value, receiver in zip(values, actor.arguments, strict=True):
        if type(value) is not Speculated or value.stop is not stop:
            arguments.append(value)
        elif confirmed:
            arguments.append(value.value)
        else:
            arguments.append(receiver)
    return (yield from actor.read_each(arguments))
