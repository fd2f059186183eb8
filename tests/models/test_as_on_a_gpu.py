"""What a GPU changes that a CPU can show: the dtype is bfloat16, and a step's tensors are not on
the host.
"""

import numpy as np
import pytest
from torch.utils._pytree import tree_leaves

from streamflow import Audio
from streamflow.topology import load_topology

from . import bagel_fixtures, pi05_fixtures, vjepa2_fixtures
from .orpheus_fixtures import Choir
from .stage import Stage, topology_with


@pytest.fixture
def requests(small_vjepa2):
    """For each family: a checkpoint, a request that reaches all its weights, and the output to
    compare.
    """
    clip = {"video": np.arange(192, dtype=np.uint8).reshape(8, 8, 3), "target": [3, 20]}
    return {
        "bagel": (
            bagel_fixtures.TINY,
            bagel_fixtures.Golden(bagel_fixtures.TINY).request("edit"),
            "latent",
        ),
        "pi05": (pi05_fixtures.TINY, pi05_fixtures.golden_request(0), "actions"),
        "vjepa2": (small_vjepa2.name_or_path, ("predict", clip, {}), "latents"),
        "vjepa2_ac": (
            vjepa2_fixtures.TINY,
            vjepa2_fixtures.Golden(vjepa2_fixtures.TINY).request("context"),
            "latent",
        ),
    }


FAMILIES = ["bagel", "pi05", "vjepa2", "vjepa2_ac"]


@pytest.mark.parametrize("family", FAMILIES)
def test_bfloat16_stays_close(requests, family, tmp_path):
    checkpoint, request, output = requests[family]

    def result(dtype):
        path = topology_with(
            family, tmp_path, checkpoint, every={"dtype": dtype}, vit={"shortest_vit_edge": 28}
        )
        return np.array(Stage(path, tasks=request[:1]).ask(request)[0][output])

    exact = result("float32")
    halved = result("bfloat16")
    assert 0 < np.linalg.norm(halved - exact) < 0.05 * np.linalg.norm(exact)


def test_orpheus_speaks_in_bfloat16(orpheus):
    said = Choir(orpheus.folders, llm={"dtype": "bfloat16"}).run("speak", {"text": ["Hi"]}, seed=0)
    assert Audio.join(said["audio"]).samples.std() > 0.01


@pytest.mark.parametrize("family", [*FAMILIES, "orpheus"])
def test_no_step_mixes_in_a_tensor_from_the_host(requests, orpheus, family, tmp_path):
    """The meta device refuses that, as a GPU would."""
    checkpoint, request, _ = requests.get(family, (None, ["speak"], None))
    path = (
        topology_with(family, tmp_path, checkpoint, every={"dtype": "bfloat16"})
        if checkpoint
        else None
    )
    topology = load_topology(
        path or orpheus.topology(tmp_path, "bfloat16"), device="cpu", tasks=request[:1]
    )
    topology.workers.update(
        {name: worker._replace(device="meta") for name, worker in topology.workers.items()}
    )
    folders = {name: topology.fetch(name, weights=True) for name in topology.checkpoints}
    for name, node in topology.nodes.items():
        for job in node.component(topology.setup(name, folders)).warm_up():
            outputs = getattr(result := job.run_alone(), "outputs", result)
            assert {tensor.device.type for tensor in tree_leaves(outputs)} == {"meta"}
