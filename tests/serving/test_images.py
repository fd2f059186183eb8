"""The image routes, and chat with images, on a tiny BAGEL."""

import base64
import io

import httpx
import numpy as np
import openai
import pydantic
import pytest
from openai.types import ImageEditStreamEvent, ImageGenStreamEvent, ImagesResponse
from PIL import Image

from streamflow import Client
from tests.models.bagel_fixtures import TINY, Golden
from tests.models.omni_fixtures import data_url, picture, saved

from .caller import Caller, sdk_for, text_of

QUICKLY = {"seed": 5, "steps": 4}


@pytest.fixture
def sdk(bagel):
    with sdk_for(bagel) as sdk:
        yield sdk


def opened(encoded):
    return Image.open(io.BytesIO(base64.b64decode(encoded)))


def test_generations_are_the_tasks_images_with_a_seed_for_each(bagel, sdk):
    reply = sdk.images.generate(prompt="a cat", n=2, size="48x32", quality=None, extra_body=QUICKLY)
    ImagesResponse.model_validate(reply.to_dict())
    for seed, each in enumerate(reply.data, 5):
        expected = Client(bagel.url).run(
            "draw", {"text": "a cat"}, seed=seed, steps=4, size=[48, 32]
        )["image"]
        np.testing.assert_allclose(np.array(opened(each.b64_json), int), expected, atol=1)
    assert (reply.usage.output_tokens, reply.usage.input_tokens_details.image_tokens) == (12, 0)


def test_formats_the_default_size_and_a_thought(sdk):
    options = {"prompt": "a cat", "extra_body": QUICKLY | {"think": True, "max_tokens": 6}}
    (each,) = sdk.images.generate(**options, output_format="webp", response_format="url").data
    image = opened(each.url.removeprefix("data:image/webp;base64,"))
    assert (image.format, image.size, bool(each.revised_prompt)) == ("WEBP", (96, 96), True)
    small, large = (
        sdk.images.generate(**options, output_format="jpeg", output_compression=level)
        .data[0]
        .b64_json
        for level in (10, 90)
    )
    assert len(small) < len(large) and opened(small).format == "JPEG"


@pytest.mark.parametrize("editing", [False, True])
def test_a_stream_has_partial_images_and_then_the_whole(sdk, editing):
    make, kind = (
        (sdk.images.edit, ImageEditStreamEvent)
        if editing
        else (sdk.images.generate, ImageGenStreamEvent)
    )
    options = {"prompt": "a cat", "size": "32x32", "extra_body": QUICKLY}
    options |= {"image": saved(picture(64, 48))} if editing else {}
    *partial, whole = (
        pydantic.TypeAdapter(kind).validate_python(event.to_dict())
        for event in make(**options, stream=True, partial_images=2)
    )
    assert [each.partial_image_index for each in partial] == [0, 1]
    assert whole.b64_json == make(**options).data[0].b64_json != partial[0].b64_json


def test_progress_is_sent_if_asked_for_and_a_lower_quality_takes_fewer_steps(sdk):
    *steps, _ = sdk.images.generate(
        prompt="a cat", quality="low", stream=True, extra_body={"progress": True}
    )
    assert [(each.type, each.step, each.steps) for each in steps] == [
        ("image_generation.progress", step, 15) for step in range(1, 16)
    ]


def test_photos_as_people_have_them(bagel, sdk):
    def edited(*files):
        return opened(
            sdk.images.edit(image=list(files), prompt="snow", extra_body=QUICKLY).data[0].b64_json
        )

    photo = picture(96, 64)
    exif = Image.Exif()
    exif[0x0112] = 6
    expected = edited(saved(photo))
    assert expected.size == (96, 64)
    for file in (
        saved(photo.rotate(90, expand=True), exif=exif),
        saved(photo.convert("CMYK"), "TIFF"),
        saved(photo, "WEBP", lossless=True),
    ):
        assert edited(file).tobytes() == expected.tobytes()
    clear = Image.new("RGBA", (64, 64), (9, 9, 9, 0))
    white = Image.new("RGB", (64, 64), "white")
    assert edited(saved(clear)).tobytes() == edited(saved(white)).tobytes()
    assert edited(saved(photo), saved(picture(300, 900).convert("CMYK"), "JPEG")).size == (32, 96)

    body = {"images": [{"image_url": data_url(saved(photo))}], "prompt": "snow", **QUICKLY}
    (same,) = httpx.post(f"{bagel.url}/v1/images/edits", json=body, timeout=60).json()["data"]
    assert opened(same["b64_json"]).tobytes() == expected.tobytes()


@pytest.mark.parametrize(
    ("changes", "param", "cause"),
    [
        ({"size": "1536x1024"}, "size", "a multiple of 16, from 16 to 96"),
        ({"size": "40x32", "stream": True}, "size", "a multiple of 16, from 16 to 96"),
        ({"size": "large"}, "size", "such as 1024x768"),
        ({"prompt": " "}, "prompt", "blank"),
        ({"prompt": "é" * 40_000}, "prompt", "no room"),
        ({"n": 11}, "n", "less than or equal to 10"),
        ({"partial_images": 1}, "partial_images", "needs `stream`"),
        ({"background": "transparent"}, "background", "not supported"),
        ({"extra_body": {"steps": 0}}, "steps", "greater than or equal to 1"),
        ({"image": b"no image"}, "image", "damaged"),
        (
            {"image": saved(picture(64, 64)), "mask": saved(picture(64, 64))},
            "mask",
            "not supported",
        ),
    ],
)
def test_a_bad_request_names_its_field(sdk, changes, param, cause):
    with pytest.raises(openai.BadRequestError, match=cause) as caught:
        (sdk.images.edit if "image" in changes else sdk.images.generate)(
            **{"prompt": "a cat"} | changes
        )
    assert caught.value.param == param


def test_a_model_that_makes_no_images_says_so(office):
    with sdk_for(office) as sdk, pytest.raises(openai.BadRequestError, match="makes no images"):
        sdk.images.generate(prompt="a cat")


@pytest.mark.parametrize(("name", "effort"), [("und", "none"), ("und_think", "high")])
def test_chat_with_an_image(sdk, name, effort):
    case = Golden(TINY).cases[name]
    image = {
        "type": "image_url",
        "image_url": {"url": data_url((TINY / case["inputs"][0]["image"]).read_bytes())},
    }
    messages = [
        {"role": "user", "content": [image, {"type": "text", "text": case["inputs"][1]["text"]}]}
    ]
    reply = sdk.chat.completions.create(
        model="any", messages=messages, max_tokens=11, reasoning_effort=effort
    )
    assert reply.choices[0].message.content == case["text"]


def test_realtime_in_text(bagel):
    case = Golden(TINY).cases["text_only"]
    with Caller(bagel) as caller:
        assert text_of(caller.ask(case["inputs"][0]["text"])[-1]) == case["text"]
