"""Random programs over streams of integers.

Each is a pair: a subgraph, and a plain function that says what it gives.

The plain side of a stream is a list, with BREAK after each segment.
"""

import itertools
import random
from collections.abc import Callable
from typing import NamedTuple

from streamflow.chunk_policies import ContextWindow, Gather
from streamflow.graph import Keep, Loop, Parallel, Sequential, Turn, Walk
from streamflow.model import Kind, Model, Task

from .toys import MODULUS, NODES

BREAK = "break"


class Program(NamedTuple):
    wire: Callable
    plain: Callable


def items_of(stream):
    return [item for item in stream if item != BREAK]


def per_segment(stream, function):
    result = []
    segment = []
    for item in stream:
        if item == BREAK:
            result = [*result, *function(segment), BREAK]
            segment = []
        else:
            segment.append(item)
    return result + (function(segment) if segment or not stream else [])


def per_item(stream, function):
    return [result for item in stream for result in ([BREAK] if item == BREAK else function(item))]


def zip_add(first, second):
    result = []
    second = iter(second)
    for item in first:
        if item != BREAK and (other := next(second, None)) is None:
            break
        result.append(BREAK if item == BREAK else (item + other) % MODULUS)
    return result


def total(items):
    return (len(items) + sum(items)) % MODULUS


def weigh_windows(segment, size, left, right):
    windows = (
        segment[max(start - left, 0) : start + size + right]
        for start in range(0, len(segment), size)
    )
    return [
        sum((index + 1) * item for index, item in enumerate(window)) % MODULUS for window in windows
    ]


def random_loop(rng, depth):
    """Its plain side takes one value, and gives the final value and the emitted ones."""
    body = random_step(rng, depth - 1)
    node = rng.choice(NODES)
    inner = random_loop(rng, depth - 1) if depth > 1 and rng.random() < 0.3 else None
    limit = rng.choice([0, 1, 3, "horizon"])
    divisor = rng.choice([None, 3])
    credit = rng.randint(1, 3)

    def turn(x):
        y, emitted = inner.wire(x) if inner else (x, None)
        y = body.wire(y)
        emitted = emitted if inner else y
        return Turn(
            y.buffered(credit),
            emitted.buffered(credit),
            node.divisible(y, divisor) if divisor else None,
        )

    def plain(x):
        emitted = []
        for _ in range(x % 4 if limit == "horizon" else limit):
            x, inner_emitted = inner.plain(x) if inner else (x, None)
            x = body.plain(x)
            emitted += inner_emitted if inner else [x]
            if divisor and x % divisor == 0:
                break
        return x, emitted

    return Program(
        lambda x: Loop(turn, limit=node.remainder(x, 4) if limit == "horizon" else limit)(x), plain
    )


def random_step(rng, depth):
    """One item out for each item in, as a loop's body must give. Its plain side takes one value."""
    node = rng.choice(NODES)
    other = rng.choice(NODES)
    k = rng.randrange(MODULUS)
    match rng.choice(
        ["add", "square", "remember"] + ["sequence", "branches", "final", "gathered"] * (depth > 0)
    ):
        case "add":
            return Program(lambda x: node.add(x, k), lambda x: (x + k) % MODULUS)
        case "square":
            return Program(node.square, lambda x: x * x % MODULUS)
        case "remember":  # a KV context goes round a loop, is forked, and may change workers

            def turn(x, context):
                x, context = node.remember(x, context)
                aside, _ = node.remember(node.add(x, k), context)
                x, context = other.remember(x, context)
                return node.add(x, aside), context

            def plain(x):
                def remember(x, before):
                    return (before + x * (1 + x % 7)) % MODULUS

                memory = 0
                for _ in range(3):
                    first = remember(x, memory)
                    memory = remember(first, first)
                    x = (memory + remember((first + k) % MODULUS, first)) % MODULUS
                return x

            return Program(lambda x: Loop(turn, limit=3)(x, None)[0], plain)
        case "sequence":
            first = random_step(rng, depth - 1)
            second = random_step(rng, depth - 1)
            return Program(
                Sequential(first.wire, second.wire), lambda x: second.plain(first.plain(x))
            )
        case "branches":
            first = random_step(rng, depth - 1)
            second = random_step(rng, depth - 1)
            wire = Sequential(Parallel(first.wire, second.wire), node.add)
            return Program(wire, lambda x: (first.plain(x) + second.plain(x)) % MODULUS)
        case "final":
            loop = random_loop(rng, depth)
            return Program(lambda x: loop.wire(x)[0], lambda x: loop.plain(x)[0])
        case "gathered":
            loop = random_loop(rng, depth)

            def wire(x):
                return node.add(x, other.total(loop.wire(x)[1].chunked(Gather())))

            return Program(wire, lambda x: (x + total(loop.plain(x)[1])) % MODULUS)


def random_program(rng, depth):
    """Any stream to any stream."""
    program = _combination(rng, depth) if depth else _operator(rng)
    credit = rng.choice([1, 1, 2, 32])
    return Program(lambda x: program.wire(x.buffered(credit)).buffered(credit), program.plain)


def _operator(rng):
    node = rng.choice(NODES)
    other = rng.choice(NODES)
    window = rng.randint(1, 5), rng.randint(0, 2), rng.randint(0, 2)
    policy = ContextWindow(window[0], left=window[1], right=window[2])
    match rng.choice(["burst", "rows", "window", "gather", "running", "take", "steps", "emitted"]):
        case "burst":
            return Program(node.burst, lambda s: per_item(s, lambda x: list(range(x, x + x % 4))))
        case "rows":

            def plain(stream):
                rows = (list(range(x, x + x % 4)) for x in items_of(stream))
                return [
                    item for segment in rows for item in (*weigh_windows(segment, *window), BREAK)
                ]

            return Program(lambda s: other.weigh(node.rows(s).split().chunked(policy)), plain)
        case "window":
            return Program(
                lambda s: node.weigh(s.chunked(policy)),
                lambda s: per_segment(s, lambda x: weigh_windows(x, *window)),
            )
        case "gather":
            return Program(
                lambda s: node.total(s.chunked(Gather())),
                lambda s: per_segment(s, lambda x: [total(x)]),
            )
        case "running":

            def plain(stream):
                sums = itertools.accumulate(items_of(stream))
                return per_item(stream, lambda _: [next(sums) % MODULUS])

            return Program(node.running_sum, plain)
        case "take":
            count = rng.randint(1, 8)

            def plain(stream):
                ends = [index + 1 for index, item in enumerate(stream) if item != BREAK]
                return stream[: ends[count - 1]] if len(ends) >= count else stream

            return Program(lambda s: node.take(s, count), plain)
        case "steps":  # adding to the input gives the result the input's segments
            step = random_step(rng, 2)
            return Program(
                lambda s: node.add(s, step.wire(s)),
                lambda s: zip_add(s, map(step.plain, items_of(s))),
            )
        case "emitted":
            loop = random_loop(rng, 3)
            return Program(
                lambda s: loop.wire(s)[1],
                lambda s: [y for x in items_of(s) for y in (*loop.plain(x)[1], BREAK)],
            )


def _combination(rng, depth):
    first = random_program(rng, depth - 1)
    second = random_program(rng, depth - 1)
    node = rng.choice(NODES)
    match rng.choice(["sequence", "sequence", "zip", "broadcast", "fed"]):
        case "sequence":
            return Program(
                Sequential(first.wire, second.wire), lambda s: second.plain(first.plain(s))
            )
        case "zip":
            wire = Sequential(Parallel(first.wire, second.wire), node.add)
            return Program(wire, lambda s: zip_add(first.plain(s), items_of(second.plain(s))))
        # One branch must see the whole stream before the other's first item is read.
        case "broadcast":

            def plain(stream):
                totals = items_of(per_segment(second.plain(stream), lambda x: [total(x)]))
                return zip_add(
                    first.plain(stream), itertools.chain(totals, itertools.repeat(totals[-1]))
                )

            return Program(
                lambda s: node.add(
                    first.wire(s), node.total(second.wire(s).chunked(Gather())).repeated()
                ),
                plain,
            )
        # Each turn of a loop reads an item from outside, and the loop ends when they do.
        case "fed":

            def wire(stream):
                def turn(x):
                    y = node.add(x, feed)
                    return Turn(y, emit=y)

                feed = second.wire(stream)
                return Loop(turn, limit=3)(first.wire(stream))[1]

            def plain(stream):
                result = []
                feed = items_of(second.plain(stream))
                for x in items_of(first.plain(stream)):
                    taken = feed[:3]
                    feed = feed[3:]
                    result += [*((x + y) % MODULUS for y in itertools.accumulate(taken)), BREAK]
                    if len(taken) < 3:
                        break
                return result

            return Program(wire, plain)


def random_task(seed):
    """A task of two Walks, the second reading what the first kept, and the outputs that it should
    give.
    """
    rng = random.Random(seed)
    first, second, aside = (random_program(rng, rng.randint(0, 3)) for _ in range(3))

    def begin(x):
        y = first.wire(x)
        return {"kept": Keep(y), "aside": aside.wire(y)}

    def end(y):
        return {"y": second.wire(y)}

    begin.__name__ = f"begin{seed}"
    end.__name__ = f"end{seed}"
    walks = Walk(begin), Walk(end)

    def choose(request):
        results = yield walks[0](x=request.input("x"))
        yield walks[1](y=results["kept"])

    def expected(x):
        y = first.plain(x)
        return {"aside": items_of(aside.plain(y)), "y": items_of(second.plain(y))}

    return Task(
        choose=choose, walks=walks, inputs={"x": Kind()}, outputs={"aside": Kind(), "y": Kind()}
    ), expected


SAMPLES = {f"task{seed}": random_task(seed) for seed in range(1000, 1020)}
MODEL = Model({name: task for name, (task, _) in SAMPLES.items()})
