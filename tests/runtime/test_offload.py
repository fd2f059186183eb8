"""Ops that wait for work off the step thread, in a real worker."""

import asyncio
import threading
import time
from pathlib import Path

import pytest
import torch

from streamflow import Pipeline, RequestError
from streamflow.engines import offload
from streamflow.graph import Node, Walk, op
from streamflow.model import Component, Kind, Model, Task
from tests.helpers import assert_nothing_held, eventually


def wait_for_file(path):
    while not Path(path).exists():
        time.sleep(0.01)
    return threading.current_thread().name


async def wait_for_ever(path):
    try:
        Path(path).write_text("begun")
        await asyncio.Event().wait()
    finally:
        Path(path).write_text("cancelled")


def refuse(argument):
    raise RequestError(f"No {argument}.")


def count_threads(argument):
    return torch.get_num_threads()


class Errand(Component):
    def __init__(self, setup):
        super().__init__(setup)
        self.engine = setup.batched_engine(lambda x: x + 1)

    @op()
    def run(self, call, order):
        if order == "step":
            return int((yield self.engine.run(torch.tensor(1))))
        return (yield offload(globals()[order[0]], order[1]))


@Walk
def run(order):
    return {"result": Node("errand", Errand).run(order)}


def choose(request):
    yield run(order=request.input("order"))


MODEL = Model(
    {"run": Task(choose=choose, walks=(run,), inputs={"order": Kind()}, outputs={"result": Kind()})}
)


@pytest.fixture(scope="module")
def pipeline(tmp_path_factory):
    (path := tmp_path_factory.mktemp("errand") / "errand.yaml").write_text(
        "model: tests.runtime.test_offload:MODEL\npartitions: {all: {nodes: errand}}\nworkers: "
        "{cpu: {threads: 2}}"
    )
    with Pipeline(path) as pipeline:
        yield pipeline
        assert_nothing_held(pipeline)


def result_of(response):
    ((_, result),) = response
    return result


def test_steps_and_other_calls_go_on_while_a_call_blocks(pipeline, tmp_path):
    blocked = pipeline.stream("run", {"order": ("wait_for_file", str(tmp_path / "go"))})
    assert result_of(pipeline.stream("run", {"order": ("count_threads", None)})) == 1
    assert result_of(pipeline.stream("run", {"order": "step"})) == 2
    (tmp_path / "go").touch()
    assert result_of(blocked).startswith("streamflow-offload")


def test_an_error_is_raised_in_the_op(pipeline):
    with pytest.raises(RequestError, match=r"^No way\.$"):
        pipeline.run("run", {"order": ("refuse", "way")})


def test_cancelling_a_request_cancels_its_coroutine(pipeline, tmp_path):
    response = pipeline.stream("run", {"order": ("wait_for_ever", str(note := tmp_path / "note"))})
    assert eventually(note.exists)
    response.close()
    assert eventually(lambda: note.read_text() == "cancelled")
