"""Our use of FlashInfer.

With no GPU, its real wrapper runs, and only the compiled module under it is replaced.
"""

import contextlib
import inspect
import itertools
import logging
import types
from unittest import mock

import pytest
import torch

from streamflow.engines import AutoregressiveEngine, KVCache, KVShape
from streamflow.engines.device.cuda_graphs import FastPaths, GraphRunner
from streamflow.engines.device.streams import CudaStream
from streamflow.engines.device.tp_group import TPGroup
from streamflow.kernels import attention, choice
from streamflow.kernels.attention import Span
from streamflow.kernels.choice import PLAIN, Kernels
from tests.gpu.interpreter import DEVICE

from .test_triton import STEPS, assert_close, attend_with, dense_attention, noise, paged_case

if DEVICE.type == "cuda":
    pytest.importorskip("flashinfer")
from flashinfer import prefill


class Module:
    """The kernel, as its source defines it.

    A run trusts the lengths that the plan was given, as the real one does.
    """

    def __init__(self, names):
        self._names = names

    def plan(self, floats, integers, pinned, first_rows, first_pages, lengths, *rest):
        integers.view(torch.int32)[: len(lengths)] = lengths
        return []

    def paged_run(self, *arguments):
        given = types.SimpleNamespace(**dict(zip(self._names, arguments, strict=False)))
        assert (
            given.layout == 0
            and given.q.stride(2) == 1
            and given.paged_k_cache.stride() == given.paged_v_cache.stride()
        )
        stored = torch.stack((given.paged_k_cache, given.paged_v_cache), 2)
        spans = []
        rows, pages = (
            itertools.pairwise(starts.tolist())
            for starts in (given.qo_indptr, given.paged_kv_indptr)
        )
        for index, ((first_row, last_row), (first, last)) in enumerate(
            zip(rows, pages, strict=True)
        ):
            length = (last - first - 1) * stored.shape[1] + int(given.paged_kv_last_page_len[index])
            assert length == given.int_workspace_buffer.view(torch.int32)[index]
            assert last_row - first_row <= length or given.mask_mode == 0
            spans.append(
                Span(
                    last_row - first_row,
                    length,
                    given.paged_kv_indices[first:last].tolist(),
                    given.mask_mode == 1,
                )
            )
        given.o.copy_(
            dense_attention(given.q, stored, spans, given.window_left + 1, given.sm_scale).view_as(
                given.o
            )
        )


@pytest.fixture(autouse=True)
def runs(gpu, request, monkeypatch):
    """Counts FlashInfer's runs, and keeps any other handover from hiding a log line."""
    torch.manual_seed(0)
    choice.warn_once.cache_clear()
    wrapper = prefill.BatchPrefillWithPagedKVCacheWrapper
    monkeypatch.setattr(wrapper, "run", mock.create_autospec(wrapper.run, side_effect=wrapper.run))
    if gpu == "cpu":
        signature = (
            inspect.getsource(prefill.get_batch_prefill_module)
            .split("def paged_run(")[1]
            .split(") ->")[0]
        )
        module = Module([line.split(":")[0].strip() for line in signature.strip().splitlines()])
        module.paged_run = request.getfixturevalue("stand_in").recordable(module.paged_run)
        empty = torch.empty
        monkeypatch.setattr(
            prefill, "get_batch_prefill_module", lambda backend, *options: {"fa2": module}[backend]
        )
        monkeypatch.setattr(prefill, "device_support_pdl", lambda device: False)
        monkeypatch.setattr(
            torch, "empty", lambda *size, pin_memory=False, **options: empty(*size, **options)
        )
        monkeypatch.setattr(torch.cuda, "Event", lambda enable_timing: mock.Mock())
        monkeypatch.setattr(torch.cuda, "device", lambda device: contextlib.nullcontext())
    return wrapper.run


@pytest.mark.parametrize("fixed", [False, True])
@pytest.mark.parametrize(
    ("step", "window"),
    [("decode", None), ("decode", 21), ("prompts", None), ("prompts", 21), ("blocks", None)],
)
def test_each_mask(step, window, fixed, runs):
    query, stored, spans = paged_case(STEPS[step], 6, 2, 64, torch.bfloat16)
    ours = attend_with(
        attention.backend("flashinfer", DEVICE), query, stored, spans, window, 0.2, fixed
    )
    assert_close(ours, dense_attention(query, stored, spans, window, 0.2), torch.bfloat16)
    assert runs.call_count == 1


@pytest.mark.parametrize(
    ("step", "size", "dtype", "window", "reason"),
    [
        ("blocks", 64, torch.float32, None, "takes no torch.float32"),
        ("blocks", 72, torch.float16, None, "takes no heads of size 72"),
        ("both masks", 64, torch.float16, None, "cannot have causal and bidirectional blocks"),
        ("blocks", 64, torch.float16, 9, "cannot slide a window"),
        ("blocks", 128, torch.float16, None, "could not start (RuntimeError: no nvcc)"),
    ],
)
def test_what_it_cannot_do_goes_to_triton_with_one_line_in_the_log(
    step, size, dtype, window, reason, runs, caplog, monkeypatch
):
    monkeypatch.setattr(
        prefill, "get_batch_prefill_module", mock.Mock(side_effect=RuntimeError("no nvcc"))
    )
    (query, stored, spans) = paged_case(STEPS[step], 2, 1, size, dtype)
    backend = attention.backend("flashinfer", DEVICE)
    with caplog.at_level(logging.WARNING):
        for _ in range(2):
            ours = attend_with(backend, query, stored, spans, window)
            assert_close(ours, dense_attention(query, stored, spans, window, None), dtype)
    assert [reason in line for line in caplog.messages] == [True]
    assert not runs.called


def test_graphs_are_planned_again_before_each_replay(runs):
    table = noise(50, 2, 4, 64, dtype=torch.float16)

    def forward(step, ids):
        parts = (table[:, layer].index_select(0, ids).split((2, 1, 1), 1) for layer in (0, 1))
        return {
            "rows": torch.cat(
                [step.attend(n, *each, (None, 7)[n]) for n, each in enumerate(parts)], 1
            )
        }

    def outputs(paths):
        runner = GraphRunner(TPGroup(CudaStream(DEVICE)), paths)
        cache = KVCache(KVShape(2, 1, 64), 512, torch.float16, DEVICE)
        engine = AutoregressiveEngine(
            forward, cache, max_batch=4, prefill_tokens=32, row_outputs=["rows"], runner=runner
        )
        runner.warming_up = True
        for count in (2, 1):
            engine.extend(None, {"ids": [0] * count}).run_alone()
        runner.warming_up = False
        captured = runs.call_count
        contexts = {}
        rows = []
        for turn in range(20):
            present = [n for n in range(4) if 3 * n <= turn < 14 + 2 * n]
            jobs = {
                engine.extend(
                    contexts.get(n), {"ids": [turn + n] * (1 if n in contexts else 5 + 4 * n)}
                ): n
                for n in present
            }
            for job in jobs:
                engine.submit(job)
            for job, result in engine.step():
                contexts[jobs[job]] = result.context
                rows.append(result.outputs["rows"])
        assert runs.call_count == captured and bool(captured) == paths.graphs
        return torch.cat(rows)

    expected = outputs(FastPaths(PLAIN, graphs=False))
    assert_close(
        outputs(FastPaths(Kernels("torch", "flashinfer"))), expected.float().cpu(), torch.float16
    )


def test_it_is_the_default_on_a_gpu_only_and_each_backend_falls_to_the_next(monkeypatch, caplog):
    cuda = torch.device("cuda")
    cpu = torch.device("cpu")
    assert Kernels.best(cuda) == Kernels("triton", "flashinfer")
    assert Kernels.best(cuda, "torch", "triton") == Kernels("torch", "triton")
    assert Kernels.best(cpu) == Kernels("c", "torch")
    monkeypatch.setattr("importlib.util.find_spec", lambda name: name == "triton")
    caplog.clear()
    assert (
        Kernels.best(cuda)
        == Kernels.best(cuda, "auto", "flashinfer")
        == Kernels("triton", "triton")
    )
    assert caplog.messages == ["flashinfer cannot run on cuda here, so its work goes to triton."]
