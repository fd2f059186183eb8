"""`streamflow up topologies/qwen3_omni.yaml`, unchanged, on the simulated GPU.

The tiny checkpoint has the published tokenizer and chat template, if they are beside the checkout.
"""

import base64
import json
import os

import numpy as np
import pytest
from matplotlib.cbook import get_sample_data
from PIL import Image

from streamflow import Audio
from tests.helpers import ROOT, Server, eventually
from tests.models.omni_fixtures import NEW_TOKENS, PublishedReference, data_url
from tests.models.published import PUBLISHED
from tests.serving.caller import RATE, Caller, audio_of, pcm, sdk_for, text_of

from .simulator import COMMAND

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:Passing `repetition_penalty`")]

RECORDING = ROOT / "tests/data/librivox.flac"
PHOTO = get_sample_data("grace_hopper.jpg", asfileobj=False)
MEGABYTES = 3072
UNTOUCHED_MEGABYTES = 2048


@pytest.fixture(scope="module")
def reference(request, tmp_path_factory):
    if not PUBLISHED.exists():
        return request.getfixturevalue("omni")
    return PublishedReference(tmp_path_factory.mktemp("omni"), PUBLISHED / "qwen3_omni")


@pytest.fixture(scope="module")
def server(reference):
    environment = os.environ | {
        "SIMULATED_GPU": json.dumps({"megabytes": MEGABYTES, "launch_seconds": 2e-5})
    }
    flags = "--checkpoint", reference.folder
    with Server("topologies/qwen3_omni.yaml", *flags, env=environment, command=COMMAND) as server:
        yield server
        assert server.health().json()["workers"][0]["restarts"] == 0


def photo_url():
    with open(PHOTO, "rb") as file:
        return data_url(file.read())


def test_chat_completions_answer_a_recording_and_a_photo_aloud(server, reference):
    recording = {"data": base64.b64encode(RECORDING.read_bytes()).decode(), "format": "flac"}
    parts = [
        {"type": "image_url", "image_url": {"url": photo_url()}},
        {"type": "input_audio", "input_audio": recording},
        {"type": "text", "text": "Is that true of her? 请简短回答。"},
    ]
    with sdk_for(server) as sdk:
        reply = sdk.chat.completions.create(
            model="any",
            messages=[
                {"role": "system", "content": "Be brief."},
                {"role": "user", "content": parts},
            ],
            modalities=["text", "audio"],
            audio={"voice": "chelsie", "format": "wav"},
            temperature=0,
            max_tokens=NEW_TOKENS,
        )
    conversation = [
        ("system", "Be brief."),
        ("user", Image.open(PHOTO), Audio.read(RECORDING), parts[2]["text"]),
    ]
    expected = reference.generate(conversation, voice="chelsie")
    audio = reply.choices[0].message.audio
    assert (audio.transcript, reply.usage.prompt_tokens) == (expected.text, len(expected.prompt))
    np.testing.assert_allclose(
        Audio.read(base64.b64decode(audio.data)).samples, expected.samples, atol=1e-4, rtol=0
    )


def test_realtime_answers_a_photo_and_a_spoken_turn_aloud(server, reference):
    said = Audio.from_pcm16(pcm(Audio.read(RECORDING)), RATE)
    options = {
        "temperature": 0,
        "max_output_tokens": NEW_TOKENS,
        "audio": {"input": {"turn_detection": None}},
    }
    with Caller(server, **options) as caller:
        photo = {"type": "input_image", "image_url": photo_url()}
        caller.send(
            "conversation.item.create", item={"type": "message", "role": "user", "content": [photo]}
        )
        caller.append(said.to_pcm16())
        caller.send("input_audio_buffer.commit")
        caller.send("response.create")
        events = caller.until("response.done")
    # One turn.
    expected = reference.generate(
        [("user", Image.open(PHOTO), " ", Audio.read(said.to_wav(), rate=16000))]
    )
    assert text_of(events[-1]) == expected.text
    np.testing.assert_allclose(
        Audio.from_pcm16(audio_of(events), RATE).samples, expected.samples, atol=1e-4, rtol=0
    )


def test_a_spoken_question_is_all_replays_and_the_caches_took_what_the_graphs_left(
    server, reference
):
    def steps(kind):
        metrics = server.metrics()
        return np.array(
            [metrics[f"{kind}_total", name, "cuda:0"] for name in ("thinker", "talker", "code2wav")]
        )

    def settled():
        """Workers report four times a second."""
        metrics = server.metrics()
        used = [value for (name, *_), value in metrics.items() if name == "kv_used_tokens"]
        return used and not any(used)

    assert eventually(settled)
    replays = steps("graph_replays")
    eager = steps("eager_steps")
    with Caller(server, max_output_tokens=NEW_TOKENS, temperature=0) as caller:
        caller.say(pcm(Audio.read(RECORDING)))
        assert audio_of(caller.until("response.done"))
    assert eventually(lambda: all(steps("graph_replays") > replays))
    assert list(eager[1:]) == [0, 0] and all(steps("eager_steps") == eager)

    metrics = server.metrics()
    assert metrics["kv_size_tokens", "thinker", "cuda:0"] > 2 * 32768
    spare = MEGABYTES - UNTOUCHED_MEGABYTES
    assert 0.8 * spare < metrics["gpu_peak_bytes", "thinker", "cuda:0"] / 2**20 < 1.25 * spare
