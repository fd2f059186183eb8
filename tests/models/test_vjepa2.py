"""The published ViT-L against transformers, on a short clip."""

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from streamflow import Pipeline, RequestError
from streamflow.topology import load_topology
from streamflow_models.vjepa2.frames import read_clip
from tests.sync_guard import guard_all

from .omni_fixtures import Clip, picture
from .published import estimated, needs_published, published_tensors
from .stage import Stage, topology_with

NAME = "facebook/vjepa2-vitl-fpc64-256"
FRAMES = np.stack(
    [np.array(picture(400, 292))[:, shift : shift + 332] for shift in range(0, 40, 10)]
)
CONTEXT = np.arange(0, 256, 2)
TARGET = np.arange(300, 340)


def as_tensor(frames):
    signal = (frames / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    return torch.tensor(signal, dtype=torch.float32).permute(0, 3, 1, 2)[None]


def assert_close(ours, theirs, tolerance):
    assert np.linalg.norm(ours - theirs[0].numpy()) < tolerance * theirs.norm()


@torch.no_grad()
@pytest.mark.slow
def test_the_real_weights_encode_and_predict_a_video_file_as_transformers_does(tmp_path):
    model = transformers.VJEPA2Model.from_pretrained(NAME, dtype=torch.float32)
    masks = {
        "context_mask": [torch.tensor(CONTEXT)[None]],
        "target_mask": [torch.tensor(TARGET)[None]],
    }
    expected = model(as_tensor(FRAMES[:, 18:274, 38:294]), **masks)
    stage = Stage(topology_with("vjepa2", tmp_path, NAME))
    video = Clip(FRAMES, 4).to_file()
    encoded, predicted = stage.ask(
        ("encode", {"video": video}, {}),
        ("predict", {"video": FRAMES, "context": CONTEXT, "target": TARGET}, {}),
    )
    assert encoded["latents"][0].shape == (2, 16, 16, 1024)
    assert_close(encoded["latents"][0].reshape(512, -1), expected.last_hidden_state, 1e-4)
    assert_close(predicted["latents"][0], expected.predictor_output.last_hidden_state, 1e-4)


@torch.no_grad()
def test_the_shipped_topology_as_real_processes(small_vjepa2, tmp_path):
    frames = FRAMES[:, :73, :73]
    expected = small_vjepa2(as_tensor(frames[:, 4:68, 4:68]), skip_predictor=True).last_hidden_state
    with Pipeline(
        topology_with("vjepa2", tmp_path, small_vjepa2.name_or_path), device="cpu"
    ) as pipeline:
        assert_close(
            pipeline.run("encode", {"video": frames})["latents"].reshape(32, -1), expected, 1e-4
        )


@pytest.fixture
def stage(small_vjepa2, tmp_path):
    stage = Stage(topology_with("vjepa2", tmp_path, small_vjepa2.name_or_path))
    guard_all(stage.components)
    return stage


def test_pooling_and_a_lone_frame(stage, small_vjepa2):
    frame = np.array(picture(73, 73))
    (pooled,) = stage.ask(("encode", {"video": frame}, {"pool": True}))
    expected = small_vjepa2.get_vision_features(as_tensor(np.stack([frame[4:68, 4:68]] * 2)))
    assert_close(pooled["latents"][0], expected.mean(1), 1e-5)


def test_a_blind_prediction_cannot_see_its_targets_and_may_reach_past_the_clip(stage):
    def predicted(later, **params):
        video = [np.array(picture(73, 73, seed)) for seed in (0, 1, later, later)]
        return stage.ask(("predict", {"video": video, "target": np.arange(16, 48)}, params))[0][
            "latents"
        ][0]

    assert np.array_equal(predicted(2, blind=True), predicted(3, blind=True))
    assert not np.allclose(predicted(2), predicted(3), atol=1e-3)
    assert not np.allclose(predicted(2), predicted(2, mask_token=0), atol=1e-3)


def test_a_long_video_is_sampled_evenly_and_scaled_as_pillow_would():
    frames = np.stack([np.array(picture(160, 120, seed)) for seed in range(12)])
    read = read_clip(Clip(frames, 6).to_file(), {"frame_size": 64, "frames_per_clip": 4})
    for ours, frame in zip(read, frames[::3], strict=True):
        scaled = np.array(Image.fromarray(frame).resize((97, 73), Image.Resampling.BILINEAR))
        np.testing.assert_allclose(ours.int(), scaled[4:68, 16:80], atol=1)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"video": b"no video"}, "video is damaged"),
        ({"video": np.zeros((257, 2, 2, 3), np.uint8)}, "1 to 256 frames"),
        ({"video": np.zeros((2, 900, 3), np.uint8)}, "at most 16 times"),
        ({"target": [-1]}, "whole number from 0"),
        ({"context": [16]}, "among the clip's 16 tokens"),
    ],
)
def test_bad_input_names_its_cause(stage, changes, cause):
    with pytest.raises(RequestError, match=cause):
        stage.ask(("predict", {"video": FRAMES[0], "target": [0]} | changes, {}))


@needs_published
def test_the_published_config_takes_exactly_the_published_tensors(monkeypatch):
    assert estimated(load_topology("vjepa2"), monkeypatch)[0] == published_tensors(
        "vjepa2_ac", "vitl_tensors.txt"
    )
