"""V-JEPA 2-AC against golden cases: `--golden DIR` names another folder of them."""

import queue
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from streamflow import Client, RequestError, TopologyError
from streamflow.topology import load_topology
from streamflow_models.vjepa2.poses import moved
from tests.helpers import Server
from tests.released import each_version
from tests.sync_guard import guard_all

from .omni_fixtures import picture
from .published import estimated, needs_published, published_tensors
from .stage import Stage, listed, topology_with
from .vjepa2_fixtures import TINY, Golden, close


@pytest.fixture(scope="module")
def server(golden, tmp_path_factory):
    """On a file that is shaped like the published one."""
    folder = tmp_path_factory.mktemp("world")
    saved = {"encoder": {}, "predictor": {}, "opt": {"state": {}}, "epoch": 3}
    for name, tensor in load_file(golden.folder / "model.safetensors").items():
        saved[name.partition(".")[0]][name.partition(".")[2]] = tensor
    torch.save(saved | {"target_encoder": saved["encoder"]}, folder / "world.pt")
    shutil.copy(golden.folder / "config.json", folder)
    with Server(
        topology_with("vjepa2_ac", folder, folder / "world.pt"), "--device", "cpu"
    ) as server:
        yield server
    assert "Traceback" not in server.log


@pytest.fixture
def client(server):
    return Client(server.url)


def test_each_case(client, golden, case):
    given = golden.tensors(case)
    if case not in golden.served:
        return close(
            moved(*(torch.tensor(given[name]) for name in ("states", "actions"))),
            given["next_states"],
        )
    golden.assert_matches(case, listed(client, *golden.request(case)))
    if "context_latents" in given:
        close(
            client.run("encode", {"frames": given["frames"]})["latents"], given["context_latents"]
        )


def test_all_in_one_batch_with_no_host_sync(golden, tmp_path):
    stage = Stage(topology_with("vjepa2_ac", tmp_path, golden.folder, encoder={"max_batch": 8}))
    guard_all(stage.components)
    golden.check(stage, *golden.served)
    assert max(stage.batches("encoder")) > 1 < max(stage.batches("predictor"))
    assert stage.held() == {}


@pytest.fixture(scope="module")
def tiny():
    return Golden(TINY)


def test_each_latent_comes_back_before_the_next_action_is_sent(client, tiny):
    (_, inputs, _) = tiny.request("basic")
    actions = queue.SimpleQueue()
    latents = []
    inputs["states"], planned = inputs["states"][0], inputs["actions"][0].tolist()
    whole = listed(client, "rollout", inputs | {"actions": np.stack(planned)}, {})["latent"]
    actions.put(planned.pop(0))
    for name, value in client.stream("rollout", inputs | {"actions": iter(actions.get, None)}):
        if name == "latent":
            latents.append(value)
            actions.put(planned.pop(0) if planned else None)
    close(latents, whole)


def test_planning_rolls_out_groups_that_fit_the_cache(tiny, tmp_path):
    stage = Stage(topology_with("vjepa2_ac", tmp_path, TINY, predictor={"kv_cache_tokens": 700}))
    tiny.check(stage, "cem")
    assert stage.batches("predictor") == [10, 10, 10, 10, 5, 5] * 2
    assert stage.components["predictor"].engine.cache.preemptions == 0
    assert stage.held() == {}


def test_planning_shares_the_earlier_frames_and_scores_as_a_rollout_would(tiny, tmp_path):
    stage = Stage(topology_with("vjepa2_ac", tmp_path, TINY))
    (_, inputs, _) = tiny.request("context")
    past = inputs["actions"][0, :2]
    states = inputs["states"][0, :3]
    noise = np.random.default_rng(0).normal(0, 0.2, (1, 1, 4, 4))
    params = {"horizon": 1, "samples": 4, "elites": 2, "rounds": 1}
    (planned,) = stage.ask(
        ("plan", inputs | {"actions": past, "states": states, "noise": noise}, params)
    )
    assert stage.batches("predictor") == [1, 1, 4]
    last = np.insert(noise[0, 0] * [0.05, 0.05, 0.05, 1], [3] * 3, 0, 1)
    actions = np.concatenate([np.tile(past, (4, 1, 1)), last[:, None]], 1)
    (rolled,) = stage.ask(
        ("rollout", inputs | {"actions": actions, "states": states}, {"latents": False})
    )
    assert stage.batches("predictor") == [1, 1, 4] and "latent" not in rolled
    np.testing.assert_allclose(planned["energy"], rolled["energy"], atol=1e-6)


def test_a_pose_that_points_straight_up_survives_a_step():
    pose = torch.tensor([0, 0, 0, 0.3, torch.pi / 2, 0, 0.5], dtype=torch.float64)
    close(moved(pose, torch.zeros(7)), pose)


@pytest.mark.parametrize(
    ("task", "changes", "params", "param", "cause"),
    [
        ("rollout", {"actions": np.zeros((2, 6))}, {}, "actions", r"not \[2, 6\]"),
        ("rollout", {"states": [0, 0, 0, 0, 0, 0, np.nan]}, {}, "states", "not finite"),
        (
            "rollout",
            {"states": np.zeros((2, 1, 7)), "actions": np.zeros((3, 1, 7))},
            {},
            "actions",
            "same number",
        ),
        ("rollout", {"frames": np.zeros((8, 8, 4), np.uint8)}, {}, "frames", "RGB array"),
        (
            "rollout",
            {},
            {"horizon": 5},
            "actions",
            "needs 5 actions, one after each frame, and there are 2",
        ),
        ("rollout", {}, {"horizon": 33}, "horizon", "at most 33"),
        ("rollout", {"actions": iter([[0] * 7] * 33)}, {}, "actions", "limit of 32 items"),
        ("plan", {}, {}, "actions", "the 0 that were taken"),
        ("plan", {}, {"samples": 5}, "elites", "from 5 samples"),
    ],
)
def test_bad_input_names_its_cause(client, task, changes, params, param, cause):
    frame = np.zeros((8, 8, 3), np.uint8)
    inputs = {"frames": frame, "goal": frame, "states": np.zeros(7), "actions": np.zeros((2, 7))}
    with pytest.raises(RequestError, match=cause) as caught:
        client.run(task, inputs | changes, **params)
    assert caught.value.param == param


@each_version("docs/vjepa2.md", 1)
def test_the_example_in_the_docs(code, server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    picture(96, 64).save("now.jpg"), picture(96, 64, seed=1).save("goal.jpg")
    exec(
        code.replace("http://127.0.0.1:8000", server.url),
        names := {},
    )
    assert names["action"].shape == (7,) and 0 < np.abs(names["action"][:3]).max() <= 0.05


def test_a_missing_checkpoint_says_where_to_get_it(tmp_path):
    with pytest.raises(TopologyError, match=r"Download https://.*vjepa2-ac-vitg\.pt"):
        load_topology("vjepa2_ac", checkpoint=str(tmp_path / "absent.pt"))


@needs_published
def test_the_published_sizes_take_exactly_the_published_tensors(monkeypatch, tmp_path):
    taken, _ = estimated(load_topology("vjepa2_ac", checkpoint=str(tmp_path)), monkeypatch)
    used = {
        name: shape
        for name, shape in published_tensors("vjepa2_ac").items()
        if "extrinsics" not in name
    }
    assert {f"module.{name.partition('.')[2]}": shape for name, shape in taken.items()} == used
