"""What a client gets for a model's tensors."""

import numpy as np
import pytest
import torch

from streamflow import StreamflowError
from streamflow.graph import Node, Walk, op
from streamflow.model import AudioKind, Component, Kind, Model, Params, Task
from tests.runtime.cluster import Cluster


class Caster(Component):
    @op(outputs=2)
    def cast(self, call, dtype):
        tensor = torch.tensor([0.5, -0.25]).to(getattr(torch, dtype))
        return tensor, {"inner": [tensor]}


caster = Node("caster", Caster)


@Walk
def cast(dtype):
    tensor, nested = caster.cast(dtype)
    return {"plain": tensor, "audio": tensor, "nested": nested}


def choose(request):
    yield cast(dtype=request.input("dtype"))


OUTPUTS = {"plain": Kind(), "audio": AudioKind(16000), "nested": Kind()}
MODEL = Model(
    {
        "cast": Task(
            choose=choose, walks=(cast,), params=Params, inputs={"dtype": Kind()}, outputs=OUTPUTS
        )
    }
)


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn"])
def test_floats_that_numpy_lacks_come_out_as_float32(dtype):
    outputs = Cluster(MODEL).run("cast", {"dtype": [dtype]})
    for array in (
        outputs["plain"][0],
        outputs["audio"][0].samples,
        outputs["nested"][0]["inner"][0],
    ):
        assert (array.dtype, array.tolist()) == (np.float32, [0.5, -0.25])


def test_nan_in_bfloat16_is_an_error():
    with pytest.raises(StreamflowError, match="NaN"):
        Kind().present(torch.tensor([torch.nan], dtype=torch.bfloat16))
