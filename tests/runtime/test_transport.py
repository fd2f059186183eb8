import random

import numpy as np
import pytest
import torch

from streamflow.chunk_policies.chunker import BREAK, END
from streamflow.engines import KVContext
from streamflow.transport.arena import Slots
from streamflow.transport.serializer import Payload, Serializer


@pytest.fixture
def pair():
    arenas = {name: np.zeros(1 << 16, np.uint8) for name in ("near", "far")}
    return Serializer("near", arenas), Serializer("far", arenas)


def carry(pair, value):
    near, far = pair
    near.post("far", Payload(value))
    (received,) = far.decode("near", near.take_frames()["far"])
    return received.value


def test_plain_data_arrives_as_it_left(pair):
    value = [None, True, 2**63, -1.5, "é", b"\0", (1, (2,)), {3: [END, BREAK], "x": {}}]
    assert carry(pair, value) == value


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64, torch.bool])
@pytest.mark.parametrize("shape", [(), (0, 3), (1, 1), (3, 5), (90, 70), (400, 400)])
def test_tensors_of_any_size_dtype_and_layout(pair, dtype, shape):
    tensor = (torch.randn((*shape, 2)) * 3).to(dtype)[..., 1]
    received = carry(pair, tensor)
    assert received.dtype == dtype
    assert torch.equal(received, tensor)


def test_arrays_and_contexts(pair):
    array = np.arange(6000, dtype=np.int16).reshape(2, -1).T
    assert np.array_equal(carry(pair, array), array)
    entries = torch.randn(2, 5, 2, 1, 4)
    context = carry(pair, KVContext.from_tensor(entries, keys=[1, 2, b"x"]))
    assert (context.length, context.keys) == (5, [1, 2, b"x"])
    assert torch.equal(context.to_tensor(), entries)


def test_large_tensors_go_through_the_arena_and_slots_return_on_acknowledgement(pair):
    near, far = pair
    near.post("far", Payload(torch.ones(5000)))
    near.post("far", Payload(torch.zeros(5000)))
    (frame,) = near.take_frames().values()
    assert sum(map(len, frame.messages)) < 200 and frame.blobs == [[], []]
    assert [float(each.value.sum()) for each in far.decode("near", frame)] == [5000, 0]
    assert len(near.slots) == 2
    assert near.decode("far", far.take_frames()["near"]) == []
    assert len(near.slots) == 0


def test_slots_never_overlap_and_all_come_back():
    rng = random.Random(0)
    slots = Slots(1 << 14)
    taken = {}
    for _ in range(3000):
        if taken and rng.random() < 0.45:
            slots.free(offset := rng.choice(list(taken)))
            del taken[offset]
        elif (offset := slots.allocate(size := rng.randint(1, 3000))) is not None:
            assert offset + size <= 1 << 14
            assert all(
                offset + size <= start or start + length <= offset
                for start, length in taken.items()
            )
            taken[offset] = size
    for offset in taken:
        slots.free(offset)
    assert slots.allocate(1 << 14) == 0
