"""OpenAI's image routes, for any model with a task `draw` or `edit` from `messages` to `image`."""

import asyncio
import contextlib
import io
import json
import re
import time
from collections.abc import AsyncGenerator
from typing import Any, Literal

from fastapi import APIRouter, Request
from PIL import Image
from pydantic import BaseModel, Field
from starlette.datastructures import UploadFile

from ...client.wire import MAX_MESSAGE_BYTES
from ...errors import RequestError
from ...model.validation import validate_request
from ...partitions.frontend.session import Session
from ..http import (
    Body,
    StreamedResponse,
    is_form,
    read_form,
    read_object,
    refuse_unless_neutral,
    sse_event,
    to_base64,
)
from ..media_urls import MediaFetcher
from ..served import Served
from ..sliced_json import give_way

router = APIRouter()

_MAX_IMAGES = 16
_SHARE_OF_STEPS = {"low": 0.3, "medium": 0.6}
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "background": ("auto", "opaque"),
    "input_fidelity": ("high",),
    "mask": (),
    "style": (),
}


class _Body(BaseModel):
    """A field that is not here is passed on if the task has a parameter of its name, and is
    otherwise ignored.
    """

    prompt: str
    n: int = Field(1, ge=1, le=10)
    size: str = "auto"
    quality: Literal["auto", "low", "medium", "high", "standard", "hd"] = "auto"
    output_format: Literal["png", "jpeg", "webp"] = "png"
    output_compression: int = Field(100, ge=0, le=100)
    response_format: Literal["b64_json", "url"] = "b64_json"
    stream: bool = False
    partial_images: int = Field(0, ge=0, le=3)
    progress: bool = False
    seed: int | None = None


class _Commission:
    def __init__(
        self, request: Request, task: str, fields: dict[str, Any], images: list[Any]
    ) -> None:
        self._served: Served = request.app.state.served
        self._task = task
        self._fetcher = MediaFetcher(request.app.state.access.media_hosts)
        self._body: _Body = validate_request(_Body, fields)
        refuse_unless_neutral(fields, _NEUTRAL)
        body = self._body
        own = self._served.task(task).params.model_fields
        if not body.prompt.strip():
            raise RequestError("The prompt is blank.", "prompt")
        if not body.stream and (body.partial_images or body.progress):
            raise RequestError(
                "That needs `stream` to be true.", "progress" if body.progress else "partial_images"
            )
        self._params = {name: fields.get(name) for name in own} | {"size": _size(body.size)}
        self._params["previews"] = body.partial_images or None
        if body.quality in _SHARE_OF_STEPS and self._params.get("steps") is None:
            usual = own["steps"].default if "steps" in own else 1
            self._params["steps"] = max(round(usual * _SHARE_OF_STEPS[body.quality]), 1)
        parts = [{"type": "image", "image": image} for image in images]
        self._messages = [{"role": "user", "content": [*parts, body.prompt]}]
        self._created = int(time.time())
        self._usage = [dict[str, int]() for _ in range(body.n)]

    def response(self) -> StreamedResponse:
        renamed = {f"messages[0].content[{index}]": "image" for index in range(_MAX_IMAGES)} | {
            "messages": "prompt"
        }
        if self._body.stream:
            return StreamedResponse(self._events(), "text/event-stream", renamed)
        return StreamedResponse(self._whole(), "application/json", renamed)

    async def _whole(self) -> Body:
        data = [dict[str, Any]() for _ in range(self._body.n)]
        described = {}
        async with contextlib.aclosing(self._outputs()) as outputs:
            async for index, name, value in outputs:
                if name == "text":
                    data[index]["revised_prompt"] = data[index].get("revised_prompt", "") + value
                elif name == "image":
                    described = await self._described(value)
                    data[index]["b64_json"] = described.pop("b64_json")
        for each in data if self._body.response_format == "url" else ():
            each["url"] = f"data:image/{self._body.output_format};base64,{each.pop('b64_json')}"
        # An image at a time: ten of them are tens of megabytes.
        for index, each in enumerate(data):
            yield (b", " if index else b'{"data": [') + json.dumps(each).encode()
            await give_way()
        rest = json.dumps({"created": self._created, **described, "usage": _usage(self._usage)})
        yield b"], " + rest.removeprefix("{").encode()

    async def _events(self) -> Body:
        def event(kind: str, index: int, **fields: Any) -> bytes:
            kind = f"image_{'edit' if self._task == 'edit' else 'generation'}.{kind}"
            fields |= {"type": kind, "created_at": self._created, "index": index}
            return f"event: {kind}\n".encode() + sse_event(fields)

        previews = [0] * self._body.n
        images = {}
        async with contextlib.aclosing(self._outputs()) as outputs:
            async for index, name, value in outputs:
                if name == "image":
                    images[index] = value
                elif name == "end":
                    usage = _usage([self._usage[index]])
                    yield event(
                        "completed", index, usage=usage, **await self._described(images.pop(index))
                    )
                elif name == "preview":
                    previews[index] += 1
                    described = await self._described(value)
                    yield event(
                        "partial_image", index, partial_image_index=previews[index] - 1, **described
                    )
                elif self._body.progress and name in ("progress", "text"):
                    yield event(
                        "progress", index, **value if name == "progress" else {"delta": value}
                    )

    async def _outputs(self) -> AsyncGenerator[tuple[int, str, Any], None]:
        """Those of all the images as they come, each with the image's index.

        Its last is named `end`.
        """
        await self._fetcher.fill_in("messages", self._messages)
        arrived: asyncio.Queue[Any] = asyncio.Queue(1)

        async def forward(index: int, session: Session) -> None:
            try:
                async for name, value in session:
                    await arrived.put((index, name, value))
                await arrived.put((index, "end", None))
            except Exception as error:
                await arrived.put(error)

        async with contextlib.AsyncExitStack() as stack:
            for index in range(unfinished := self._body.n):
                params = self._params | {
                    "seed": None if self._body.seed is None else self._body.seed + index
                }
                opened = self._served.request(self._task, params, {"messages": self._messages})
                stack.callback(
                    asyncio.create_task(
                        forward(index, await stack.enter_async_context(opened))
                    ).cancel
                )
            while unfinished:
                if isinstance(output := await arrived.get(), Exception):
                    raise output
                if output[1] == "usage":
                    self._usage[output[0]] = output[2]
                unfinished -= output[1] == "end"
                yield output

    async def _described(self, pixels: Any) -> dict[str, Any]:
        body = self._body
        file = io.BytesIO()
        image = Image.fromarray(pixels)
        await asyncio.to_thread(
            image.save, file, body.output_format, quality=body.output_compression, compress_level=3
        )
        return {
            "b64_json": to_base64(file.getvalue()),
            "size": f"{image.width}x{image.height}",
            "quality": body.quality if body.quality in _SHARE_OF_STEPS else "high",
            "background": "opaque",
            "output_format": body.output_format,
        }


def _size(written: str) -> tuple[int, int] | None:
    if not (edges := re.fullmatch(r"(\d{1,9})x(\d{1,9})", written)) and written != "auto":
        raise RequestError(
            f"size: Write auto, or a width and height such as 1024x768, not {written!r:.80}.",
            "size",
        )
    return (int(edges[1]), int(edges[2])) if edges else None


def _usage(counts: list[dict[str, int]]) -> dict[str, Any]:
    read, seen, made = (
        sum(each.get(f"{what}_tokens", 0) for each in counts)
        for what in ("prompt", "image", "completion")
    )
    details = {"image_tokens": seen, "text_tokens": read - seen}
    return {
        "input_tokens": read,
        "input_tokens_details": details,
        "output_tokens": made,
        "total_tokens": read + made,
    }


@router.post("/v1/images/generations")
async def generations(request: Request) -> StreamedResponse:
    return _Commission(
        request, "draw", await read_object(request, MAX_MESSAGE_BYTES), []
    ).response()


@router.post("/v1/images/edits")
async def edits(request: Request) -> StreamedResponse:
    if is_form(request):
        fields = await read_form(request, MAX_MESSAGE_BYTES, ["image"], _MAX_IMAGES + 1)
        images = [
            await each.read() if isinstance(each, UploadFile) else each
            for each in fields.get("image", ())
        ]
    else:
        fields = await read_object(request, MAX_MESSAGE_BYTES)
        given = fields["images"] if isinstance(fields.get("images"), list) else ()
        images = [each.get("image_url") if isinstance(each, dict) else each for each in given]
    if not 0 < len(images) <= _MAX_IMAGES:
        raise RequestError(
            f"image: Give 1 to {_MAX_IMAGES} images, as files or in `images`.", "image"
        )
    return _Commission(request, "edit", fields, images).response()
