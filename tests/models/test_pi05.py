"""pi0.5 against openpi's golden case and transformers, and through openpi's own client."""

import functools
import json
import random
import shutil
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import httpx
import msgpack
import numpy as np
import pytest
import tokenizers
import torch
from openpi_client import image_tools, msgpack_numpy
from openpi_client.websocket_client_policy import WebsocketClientPolicy
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from streamflow import CheckpointError, Client, RequestError, StreamflowError
from streamflow.topology import load_topology
from streamflow_models.pi05.observations import read_observation
from tests.helpers import Server
from tests.released import each_version
from tests.sync_guard import guard_all

from .omni_fixtures import picture
from .pi05_fixtures import (
    CASE,
    TINY,
    DroidActionSpace,
    Reduced,
    as_lerobot,
    as_openpi,
    as_trained,
    bounds,
    close,
    golden_request,
    load_reference,
    sampled,
    save_metadata,
)
from .published import PUBLISHED, estimated, needs_published, published_tensors
from .stage import Stage, topology_with

NOISE = CASE["noise"][0]
VIEWS = [np.array(picture(56, 56, seed)) for seed in range(3)]
OFFLINE = {"tokenizer": None}
VELOCITIES = {"relative_actions": []}
DROID = {
    "observation/exterior_image_1_left": VIEWS[0],
    "observation/wrist_image_left": VIEWS[1],
    "prompt": b" pick_up\nthe cup ",
}
DROID |= {
    "observation/joint_position": np.linspace(-2.5, 2.5, 7),
    "observation/gripper_position": np.float32(0.25),
}
LIBERO = {
    "observation/image": VIEWS[0],
    "observation/wrist_image": VIEWS[1],
    "prompt": "pick up the cup",
}
LIBERO["observation/state"] = np.linspace(-1, 1, 8)
ALOHA = {
    "images": {
        "cam_high": VIEWS[0].transpose(2, 0, 1),
        "cam_low": VIEWS[1],
        "cam_right_wrist": VIEWS[2],
    }
}
ALOHA |= {"state": np.linspace(0.1, 0.9, 14), "prompt": "pick up the cup"}


def stage_of(checkpoint, folder, **robot):
    return Stage(
        topology_with("pi05", folder, checkpoint, robot=OFFLINE | robot, vision={"max_batch": 8})
    )


@pytest.fixture(scope="module")
def reference():
    return load_reference()


def test_the_golden_case_and_transformers_alone_and_batched(reference, tmp_path):
    as_openpi(tmp_path / "model", "droid", 8, 8)
    stage = stage_of(tmp_path / "model", tmp_path, **VELOCITIES)
    rng = np.random.default_rng(0)
    inputs = {
        "pixels": rng.uniform(-1, 1, (1, 3, 56, 56)),
        "tokens": [2, 9, 400],
        "noise": NOISE[::-1].copy(),
    }
    requests = [golden_request(0), golden_request(1), ("sample", inputs, {})]
    alone = [stage.ask(request)[0] for request in requests]
    guard_all(stage.components)
    for outputs in (alone, stage.ask(*requests * 2)[3:]):
        close([each["actions"][0] for each in outputs[:2]], CASE["actions"])
        close(
            [each["actions"][0] for each in outputs],
            [sampled(reference, **request[1]) for request in requests],
        )
    assert all(max(stage.batches(node)) > 1 for node in ("vision", "prefix", "expert"))
    assert stage.held() == {}


def test_a_checkpoint_that_transformers_has_built_and_saved(reference, tmp_path):
    fresh = type(reference)(reference.config)
    fresh.load_state_dict(reference.state_dict())
    fresh.save_pretrained(tmp_path / "model")
    stage = Stage(topology_with("pi05", tmp_path, tmp_path / "model"), tasks=["sample"])
    close(stage.ask(golden_request(0))[0]["actions"], CASE["actions"][:1])


def prompt_with(normalised):
    bins = np.digitize(normalised, np.linspace(-1, 1, 257)[:-1]) - 1
    return [f"Task: pick up the cup, State: {' '.join(map(str, bins))};\nAction: "]


def by_quantiles(state):
    low, high = bounds(len(state), 0)
    return (state - low) / (high - low + 1e-6) * 2 - 1


def expected(reference, tokenizer, views, pieces, size):
    """The actions, normalised and by quantiles."""
    tokens = [2, *(token for piece in pieces for token in tokenizer.encode(piece))]
    actions = sampled(
        reference, np.stack(views).transpose(0, 3, 1, 2) / 255 * 2 - 1, tokens, NOISE
    )[:, :size]
    low, high = bounds(size, 1)
    return actions, (actions + 1) / 2 * (high - low + 1e-6) + low


def act(stage, observation):
    return stage.ask(("act", {"observation": observation, "noise": NOISE}, {}))[0]["actions"][0]


def test_libero_leaves_the_state_out_of_openpis_prompt_but_not_of_lerobots(reference, tmp_path):
    tokenizer = as_openpi(tmp_path / "openpi", "physical-intelligence/libero", 8, 7)
    _, actions = expected(reference, tokenizer, VIEWS[:2], ["pick up the cup", "\n"], 7)
    close(act(stage_of(tmp_path / "openpi", tmp_path), LIBERO), actions)
    as_lerobot(tmp_path / "lerobot", 8, 7)
    _, actions = expected(
        reference, tokenizer, VIEWS[:2], prompt_with(by_quantiles(LIBERO["observation/state"])), 7
    )
    close(act(stage := stage_of(tmp_path / "lerobot", tmp_path), LIBERO), actions)
    with pytest.raises(RequestError, match="action has 8 numbers, and the checkpoint's has 7"):
        act(stage, DROID)


def test_aloha_is_adapted_both_ways(reference, tmp_path):
    tokenizer = as_openpi(tmp_path / "model", "trossen", 14, 14)
    signs = np.ones(14)
    signs[[1, 2, 8, 9]] = -1
    state = ALOHA["state"] * signs
    for gripper in (6, 13):
        linear = 0.01844 + state[gripper] * (0.058 - 0.01844)
        state[gripper] = (
            np.arcsin((0.022**2 + linear**2 - 0.036**2) / (2 * 0.022 * linear)) - 0.5476
        ) / 1.082
    _, actions = expected(reference, tokenizer, VIEWS[::2], prompt_with(by_quantiles(state)), 14)
    absolute = (actions + state) * signs
    absolute[:, [6, 13]] = (actions[:, [6, 13]] + 1.1689) / 2.1123
    close(act(stage := stage_of(tmp_path / "model", tmp_path), ALOHA), absolute)
    assert stage.manager.facts["policy_metadata"] == {"reset_pose": [0, -1.5, 1.5, 0, 0, 0]}


def test_a_lerobot_fine_tune_with_its_own_cameras_means_and_settings(reference, tmp_path):
    tokenizer = as_lerobot(tmp_path / "model", 6, 5, "MEAN_STD")
    state = np.linspace(-1, 0, 6)
    observation = {
        "observation.images.wrist": VIEWS[1] / 255,
        "eye": VIEWS[0],
        "observation.state": state,
    }
    (state_mean, state_std) = bounds(6, 0)
    (mean, std) = bounds(5, 1)
    actions, _ = expected(
        reference,
        tokenizer,
        VIEWS[:2],
        prompt_with(np.pad((state - state_mean) / state_std, (0, 26))),
        5,
    )
    stage = stage_of(tmp_path / "model", tmp_path, pad_state=True, relative_actions=[0, 1])
    close(
        act(stage, observation | {"task": "pick up the cup"}),
        actions * std + mean + [*state[:2], 0, 0, 0],
    )
    with pytest.raises(RequestError, match=r"no camera 'observation\.images\.side'"):
        act(stage, observation | {"observation.images.side": VIEWS[2]})


DROID_STATE = np.append(DROID["observation/joint_position"], 0.25)


@pytest.mark.parametrize(
    ("data", "name", "is_relative"),
    [
        ({"action_space": DroidActionSpace.JOINT_POSITION}, "mine", True),
        ({"action_space": Reduced(getattr, DroidActionSpace, "JOINT_POSITION")}, "mine", True),
        ({"action_space": Reduced(DroidActionSpace, 1)}, "mine", True),
        ({"action_space": DroidActionSpace.JOINT_VELOCITY}, "mine", False),
        ({}, "pi05_droid_finetune", False),
    ],
)
def test_a_droid_folder_from_openpis_trainer_gives_what_it_was_trained_on(
    reference, tmp_path, data, name, is_relative
):
    tokenizer = as_trained(tmp_path / "model", "droid", 8, 8, data, name=name)
    _, actions = expected(
        reference, tokenizer, VIEWS[:2], prompt_with(by_quantiles(DROID_STATE)), 8
    )
    if is_relative:
        actions[:, :7] += DROID_STATE[:7]
    close(act(stage_of(tmp_path / "model", tmp_path), DROID), actions)
    assert not (tmp_path / "model/ran").exists()


def test_a_converted_droid_checkpoint_starts_only_once_its_action_space_is_named(
    reference, tmp_path
):
    tokenizer = as_openpi(tmp_path / "model", "droid", 8, 8)
    with pytest.raises(
        CheckpointError, match=r"relative_actions` .* \[0, 1, 2, 3, 4, 5, 6\] if .* joint positions"
    ):
        stage_of(tmp_path / "model", tmp_path)
    with pytest.raises(CheckpointError, match="dimension 8 cannot be relative"):
        stage_of(tmp_path / "model", tmp_path, relative_actions=[8])
    _, actions = expected(
        reference, tokenizer, VIEWS[:2], prompt_with(by_quantiles(DROID_STATE)), 8
    )
    actions[:, :7] += DROID_STATE[:7]
    close(
        act(stage_of(tmp_path / "model", tmp_path, relative_actions=list(range(7))), DROID), actions
    )
    made_up = Stage(topology_with("pi05", tmp_path, tmp_path / "model"), random_weights=True)
    assert act(made_up, DROID).shape == (50, 8)


def with_actions_far_from_zero(folder, asset, state, action):
    def shifted(stored):
        for bound in stored["norm_stats"]["actions"].values():
            bound[3] -= 3
        return stored

    as_openpi(folder, asset, state, action)
    change_json(folder / "assets" / asset / "norm_stats.json", shifted)


def as_lerobots_port(folder):
    as_openpi(folder, "droid", 8, 8)
    change_json(
        folder / "config.json",
        lambda config: config | {"type": "pi05", "use_relative_actions": False},
    )


@pytest.mark.parametrize(
    ("save", "settings", "key"),
    [
        (lambda folder: as_openpi(folder, "me/ur5", 7, 7), {}, "relative_actions"),
        (
            lambda folder: as_openpi(folder, "me/aloha", 14, 14),
            {"robot": "aloha"},
            "relative_actions",
        ),
        (
            lambda folder: as_openpi(folder, "me/aloha", 14, 14),
            {"relative_actions": []},
            "adapt_aloha",
        ),
        (
            lambda folder: as_openpi(folder, "trossen", 14, 14),
            {"adapt_aloha": False},
            "relative_actions",
        ),
        (
            lambda folder: with_actions_far_from_zero(folder, "trossen", 14, 14),
            {},
            "relative_actions",
        ),
        (lambda folder: with_actions_far_from_zero(folder, "libero", 8, 7), {}, "relative_actions"),
        (lambda folder: as_trained(folder, "droid", 8, 8, {}), {}, "relative_actions"),
        (
            lambda folder: as_trained(folder, "me/two", 16, 16, {"extra_delta_transform": True}),
            {},
            "relative_actions",
        ),
        (as_lerobots_port, {}, "relative_actions"),
    ],
)
def test_an_action_space_that_cannot_be_told_is_not_guessed(tmp_path, save, settings, key):
    save(tmp_path / "model")
    with pytest.raises(CheckpointError, match=f"does not record .* Set `nodes.robot.{key}`"):
        stage_of(tmp_path / "model", tmp_path, **settings)


def test_libero_trained_with_deltas_and_with_the_state_in_its_prompt(reference, tmp_path):
    state = LIBERO["observation/state"]
    tokenizer = as_trained(tmp_path / "model", "me/mine", 8, 7, {"extra_delta_transform": True})
    _, actions = expected(reference, tokenizer, VIEWS[:2], prompt_with(by_quantiles(state)), 7)
    actions[:, :6] += state[:6]
    close(act(stage_of(tmp_path / "model", tmp_path), LIBERO), actions)


@pytest.mark.parametrize("deltas", [False, True])
def test_aloha_takes_its_deltas_and_its_prompt_from_its_training(reference, tmp_path, deltas):
    data = {
        "use_delta_joint_actions": deltas,
        "adapt_to_pi": False,
        "default_prompt": "pick up the cup",
    }
    tokenizer = as_trained(
        tmp_path / "model", "me/mine", 14, 14, data, policy_metadata={"reset_pose": [1, 2]}
    )
    _, actions = expected(
        reference, tokenizer, VIEWS[::2], prompt_with(by_quantiles(ALOHA["state"])), 14
    )
    if deltas:
        actions += np.where(np.arange(14) % 7 == 6, 0, ALOHA["state"])
    stage = stage_of(tmp_path / "model", tmp_path)
    close(act(stage, {key: ALOHA[key] for key in ("images", "state")}), actions)
    assert stage.manager.facts["policy_metadata"] == {"reset_pose": [1, 2]}


def test_the_topologys_default_prompt_is_for_clients_that_send_none(tmp_path):
    as_openpi(tmp_path / "model", "trossen", 14, 14)
    stage = stage_of(tmp_path / "model", tmp_path, default_prompt=ALOHA["prompt"])
    unprompted = act(stage, {key: ALOHA[key] for key in ("images", "state")})
    close(unprompted, act(stage, ALOHA))
    assert not np.allclose(unprompted, act(stage, ALOHA | {"prompt": "fold the towel"}), atol=1e-3)


@pytest.mark.parametrize(
    ("names", "relative"), [(["a", "b", "Left_Gripper.pos", "c"], [0, 1, 3, 4]), (None, range(5))]
)
def test_lerobots_relative_actions_and_its_tokenizer_folder(reference, tmp_path, names, relative):
    as_lerobot(folder := tmp_path / "model", 6, 5, use_relative_actions=True)
    step = {"enabled": True, "exclude_joints": ["gripper"], "action_names": names}
    for which, name, config in (("pre", "relative", step), ("post", "absolute", {"enabled": True})):
        added = {"registry_name": f"{name}_actions_processor", "config": config}
        change_json(
            folder / f"policy_{which}processor.json",
            lambda c, added=added: {"steps": [*c["steps"], added]},
        )
    (folder / "tokenizer.model").unlink()
    (folder / "tokenizer").mkdir()
    letters = tokenizers.Tokenizer(
        tokenizers.models.BPE({chr(code): code for code in range(128)}, [])
    )
    letters.enable_padding(length=200)
    letters.save(str(folder / "tokenizer/tokenizer.json"))

    state = np.linspace(-0.4, 0.3, 6)
    as_bytes = SimpleNamespace(encode=str.encode)
    _, actions = expected(reference, as_bytes, VIEWS[:1], prompt_with(by_quantiles(state)), 5)
    actions[:, relative] += state[relative]
    observation = {"eye": VIEWS[0], "observation.state": state, "task": "pick up the cup"}
    close(act(stage_of(folder, tmp_path), observation), actions)


def test_a_training_record_that_is_damaged_or_of_another_model_is_named(tmp_path):
    as_trained(folder := tmp_path / "model", "droid", 8, 8, {}, {"pi05": False})
    with pytest.raises(CheckpointError, match="is of another model"):
        stage_of(folder, tmp_path)
    (folder / "metadata.pt").write_bytes((folder / "metadata.pt").read_bytes()[:200])
    with pytest.raises(CheckpointError, match="Cannot read openpi's training config"):
        stage_of(folder, tmp_path)


@pytest.fixture(scope="module")
def droid(tmp_path_factory):
    folder = tmp_path_factory.mktemp("droid")
    tokenizer = as_openpi(folder / "model", "droid", 8, 8)
    topology = topology_with("pi05", folder, folder / "model", robot=OFFLINE | VELOCITIES)
    with Server(topology, "--device", "cpu", "--api-key", "sesame") as server:
        server.tokenizer = tokenizer
        server.folder = folder / "model"
        server.policy = functools.partial(
            WebsocketClientPolicy, "127.0.0.1", int(server.url.rpartition(":")[2])
        )
        yield server
    assert "Traceback" not in server.log


def test_droid_through_the_native_client(droid, reference):
    prompt = prompt_with(by_quantiles(np.append(DROID["observation/joint_position"], 0.25)))
    assert ": -1 " in prompt[0] and " 255 " in prompt[0]
    actions = Client(droid.url, api_key="sesame").run(
        "act", {"observation": DROID, "noise": NOISE}
    )["actions"]
    close(actions, expected(reference, droid.tokenizer, VIEWS[:2], prompt, 8)[1])


def test_openpis_own_client_gets_actions_for_several_robots_at_once(droid):
    def robot(_):
        policy = droid.policy(api_key="sesame")
        assert policy.get_server_metadata() == {}
        return [policy.infer(DROID) for _ in range(2)]

    with ThreadPoolExecutor(3) as pool:
        calls = list(pool.map(robot, range(3)))
    for first, second in calls:
        assert first["actions"].shape == (50, 8) and np.isfinite(first["actions"]).all()
        assert not np.array_equal(first["actions"], second["actions"])
        assert set(second["server_timing"]) - set(first["server_timing"]) == {"prev_total_ms"}
    assert httpx.get(f"{droid.url}/healthz").text == "OK\n"
    with pytest.raises(InvalidStatus, match="401"):
        droid.policy(api_key="barley")


@pytest.mark.parametrize(
    ("observation", "cause"),
    [
        (DROID | {"observation/joint_position": np.zeros(6)}, "must be a vector of 7 numbers"),
        (DROID | {"observation/gripper_position": np.float32("nan")}, "not finite"),
        (DROID | {"observation/wrist_image_left": VIEWS[0].astype(float)}, "floats from 0 to 1"),
        (DROID | {"prompt": "long " * 200}, "over the limit of 200"),
        (
            {key: DROID[key] for key in DROID if "wrist" not in key},
            "lacks 'observation/wrist_image_left'",
        ),
        ({key: DROID[key] for key in DROID if key != "prompt"}, "needs a 'prompt'"),
        (LIBERO, r"takes it as 'observation/joint_position' \(droid\)"),
    ],
)
def test_a_bad_observation_gets_an_error_and_no_actions(droid, observation, cause):
    with pytest.raises(RuntimeError, match=cause):
        droid.policy(api_key="sesame").infer(observation)


def test_damaged_frames_get_an_error_or_finite_actions(droid):
    rng = random.Random(0)
    frame = msgpack_numpy.packb(DROID | dict.fromkeys(list(DROID)[:2], VIEWS[0][:2, :2]))
    damaged = [bytearray(frame) for _ in range(40)]
    for each in damaged:
        each[rng.randrange(len(each))] = rng.randrange(256)
    for message in (
        "text",
        b"",
        b"\x91" * 5000,
        b"\xdd\xff\xff\xff\xff",
        msgpack.packb([1]),
        *map(bytes, damaged),
    ):
        with connect(
            f"ws{droid.url[4:]}", additional_headers={"Authorization": "Api-Key sesame"}
        ) as socket:
            socket.recv(), socket.send(message)
            reply = socket.recv(30)
        assert (
            len(reply) > 20
            if isinstance(reply, str)
            else np.isfinite(msgpack_numpy.unpackb(reply)["actions"]).all()
        )


@each_version("docs/pi05.md")
def test_the_example_in_the_docs(code, droid):
    code = code.replace("8000", f"{droid.url.rpartition(':')[2]}, api_key='sesame'")
    exec(code, names := {})
    assert names["actions"].shape == (50, 8)


def test_images_are_fitted_as_openpis_client_fits_them(droid, tmp_path):
    facts = stage_of(droid.folder, tmp_path, **VELOCITIES).manager.facts
    wide = np.array(picture(320, 180))
    (observation,) = read_observation(DROID | {"observation/wrist_image_left": wide}, facts)
    ours = (observation.cameras[1].permute(1, 2, 0) + 1) * 127.5
    np.testing.assert_allclose(ours, image_tools.resize_with_pad(wide, 56, 56), atol=1.001)


def test_actions_that_are_not_finite_are_withheld(droid, tmp_path):
    stage = stage_of(droid.folder, tmp_path, **VELOCITIES)
    stage.components["expert"].engine.forward._modulation[0, 0, 0, 0] = torch.nan
    with pytest.raises(StreamflowError, match="actions are not finite"):
        act(stage, DROID)


def change_json(path, change):
    path.write_text(json.dumps(change(json.loads(path.read_text()))))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (
            lambda folder: (folder / "policy_statistics.safetensors").unlink(),
            "no statistics .* `nodes.robot.statistics`",
        ),
        (
            lambda folder: (folder / "tokenizer.model").unlink(),
            "no tokenizer. Set `nodes.robot.tokenizer`",
        ),
        (
            lambda folder: change_json(
                folder / "config.json", lambda c: c | {"use_relative_actions": True}
            ),
            "action space",
        ),
        (
            lambda folder: change_json(
                folder / "config.json", lambda c: c | {"rtc_config": {"enabled": True}}
            ),
            "`rtc_",
        ),
        (
            lambda folder: change_json(folder / "config.json", lambda c: c | {"type": "pi0"}),
            "type is pi0",
        ),
        (
            lambda folder: change_json(
                folder / "policy_postprocessor.json", lambda c: {"steps": [{"registry_name": "x"}]}
            ),
            "processor step `x`",
        ),
    ],
)
def test_a_checkpoint_that_could_give_wrong_actions_says_what_to_supply(tmp_path, damage, cause):
    as_lerobot(tmp_path / "model", 8, 7)
    damage(tmp_path / "model")
    with pytest.raises(CheckpointError, match=cause):
        stage_of(tmp_path / "model", tmp_path)


def test_the_raw_model_needs_neither_statistics_nor_tokenizer(tmp_path):
    assert (
        "robot" not in load_topology(topology_with("pi05", tmp_path, TINY), tasks=["sample"]).nodes
    )


@needs_published
@pytest.mark.parametrize("config", ["config", "openpi_config", "transformers_config", "metadata"])
def test_each_published_config_takes_exactly_the_published_tensors(monkeypatch, tmp_path, config):
    if config == "metadata":
        save_metadata(tmp_path, {})
    else:
        shutil.copy(PUBLISHED / f"pi05/{config}.json", tmp_path / "config.json")
    taken, _ = estimated(
        load_topology("pi05", checkpoint=str(tmp_path), tasks=["sample"]), monkeypatch
    )
    published = published_tensors("pi05", until="## 2.")
    del published["paligemma_with_expert.gemma_expert.lm_head.weight"]  # nothing ever reads it
    assert taken == published
