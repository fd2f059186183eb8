"""Seeded ways to spoil what is well formed, and a bound on what reading it may cost."""

import contextlib
import copy
import tracemalloc

ODD = [
    None,
    True,
    -1,
    0,
    2**63,
    10**30,
    1e308,
    float("nan"),
    "",
    "\0",
    "\ud800",
    "é" * 5000,
    [],
    [[]],
    {},
    {"": {}},
]


def places(value):
    """Every container in it, with each of its keys."""
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


def reshaped(rng, value, odd=ODD):
    """With one part removed, or replaced by something odd or by another of its parts."""
    spots = list(places(value := copy.deepcopy(value)))
    (container, key) = rng.choice(spots)
    (other, other_key) = rng.choice(spots)
    luck = rng.random()
    if luck < 0.15:
        del container[key]
    else:
        container[key] = copy.deepcopy(other[other_key] if luck < 0.35 else rng.choice(odd))
    return value


def garbled(rng, data, inserts=()):
    """With a stretch of its bytes replaced."""
    start = rng.randrange(len(data))
    patch = rng.choice(
        [rng.randbytes(rng.randint(0, 4)), data[rng.randrange(len(data)) :][:12], *inserts]
    )
    return data[:start] + patch + data[start + rng.choice([0, 1, 1, 4, len(data)]) :]


@contextlib.contextmanager
def within_megabytes(limit):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < limit << 20
    finally:
        tracemalloc.stop()
