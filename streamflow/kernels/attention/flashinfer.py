"""FlashInfer's paged attention, which hands what it cannot do to the Triton kernel.

Its prefill wrapper also serves decoding: for grouped heads, its decode wrapper runs the same
kernel.
"""

import importlib.util
import os
import shutil
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..choice import say_once
from ..compilation import note_compilation
from .base import Attend, Backend, Plan, Span, Stage
from .triton import TritonPlan

_WORKSPACE_BYTES = 128 << 20
_WRAPPER_BYTES = 8 << 20  # which each allocates for its plan
_HEAD_SIZES = (64, 128, 256)


def workspace_bytes(graph_sizes: int) -> int:
    """For one engine. Its eager steps have a wrapper too."""
    return _WORKSPACE_BYTES + (graph_sizes + 1) * _WRAPPER_BYTES


def _put_ninja_on_path() -> None:
    """FlashInfer runs it by name. pip installs it in the environment, which is on PATH only if it
    was activated.
    """
    if shutil.which("ninja") or not importlib.util.find_spec("ninja"):
        return
    if folder := importlib.import_module("ninja").BIN_DIR:
        os.environ["PATH"] = os.pathsep.join([*os.get_exec_path(), folder])


class _Layers(NamedTuple):
    """What layers must have in common to share a wrapper's plan."""

    heads: int
    kv_heads: int
    size: int
    dtype: torch.dtype
    window: int | None
    scale: float | None


class FlashInferBackend(Backend):
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.wrappers: dict[Hashable, dict[_Layers, Any]] = {}
        """A graph reads its wrappers' buffers, so each fixed shape of step has its own.

        None marks a handover.
        """
        self._workspace: Tensor | None = None

    def plan(self, spans: Sequence[Span], page_size: int, stage: Stage, fixed: bool) -> Plan:
        return _FlashInferPlan(self, spans, page_size, stage, fixed)

    def new_wrapper(self, fixed: tuple[int, int, int] | None) -> Any:
        """`fixed` is a graph's rows, spans and most pages."""
        note_compilation()
        if self._workspace is None:
            _put_ninja_on_path()
            self._workspace = torch.zeros(_WORKSPACE_BYTES, dtype=torch.uint8, device=self.device)
        options: dict[str, Any] = {}
        if fixed:
            rows, spans, pages = fixed
            lengths = {
                "qo_indptr": spans + 1,
                "paged_kv_indptr": spans + 1,
                "paged_kv_indices": pages,
            }
            for name, length in (lengths | {"paged_kv_last_page_len": spans}).items():
                options[f"{name}_buf"] = torch.zeros(length, dtype=torch.int32, device=self.device)
            options |= {"use_cuda_graph": True, "max_total_num_rows": rows}
        # Named, since "auto" may choose another kernel for a later plan than the one that a graph
        # holds.
        wrapper = importlib.import_module("flashinfer").BatchPrefillWithPagedKVCacheWrapper
        return wrapper(self._workspace, kv_layout="NHD", backend="fa2", **options)


class _FlashInferPlan(TritonPlan):
    def __init__(
        self,
        backend: FlashInferBackend,
        spans: Sequence[Span],
        page_size: int,
        stage: Stage,
        fixed: bool,
    ) -> None:
        super().__init__(spans, page_size, stage, fixed)
        self._backend = backend
        self._page_size = page_size
        self._shape = (
            (sum(span.queries for span in spans), len(spans), self.capacity) if fixed else None
        )
        # A single row sees everything either way.
        masks = {span.causal for span in spans if span.queries > 1}
        self._causal = True in masks
        self._mixed = len(masks) > 1
        self.variant = frozenset(masks)
        self._wrappers = backend.wrappers.setdefault((self._shape, self.variant), {})
        self._planned: set[_Layers] = set()

    def begin(self) -> Attend:
        fallback = super().begin()
        wrappers = self._wrappers

        def attend(
            query: Tensor, stored: Tensor, window: int | None, scale: float | None
        ) -> Tensor:
            layers = _Layers(
                query.shape[1], stored.shape[3], query.shape[2], query.dtype, window, scale
            )
            if layers not in wrappers:
                wrappers[layers] = self._first_wrapper(layers)
            if wrappers[layers] is None:
                return fallback(query, stored, window, scale)
            # Only an eager pass plans here. One comes before each capture, with this same object.
            if layers not in self._planned:
                self._plan(wrappers[layers], layers)
            out: Tensor = wrappers[layers].run(query, stored.unbind(2))
            return out.flatten(1)

        return attend

    def before_replay(self) -> None:
        for layers, wrapper in self._wrappers.items():
            if wrapper is not None:
                self._plan(wrapper, layers)

    def _first_wrapper(self, layers: _Layers) -> Any:
        if not (obstacle := self._obstacle(layers)):
            try:
                self._plan(wrapper := self._backend.new_wrapper(self._shape), layers)
                return wrapper
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # it compiles its kernels at first use, which needs nvcc
                obstacle = f"could not start ({type(error).__name__}: {error})"
        say_once(f"FlashInfer {obstacle}, so the Triton kernel does that attention.")
        return None

    def _obstacle(self, layers: _Layers) -> str | None:
        if layers.dtype not in (torch.float16, torch.bfloat16):
            return f"takes no {layers.dtype}"
        if layers.size not in _HEAD_SIZES:
            return f"takes no heads of size {layers.size}"
        if self._mixed:
            return "cannot have causal and bidirectional blocks in one step"
        if layers.window and self.variant == {False}:
            return "cannot slide a window over a bidirectional block"
        return None

    def _plan(self, wrapper: Any, layers: _Layers) -> None:
        # It reads the offsets on the host, and would wait for the device to copy page numbers that
        # were not there yet.
        host = torch.empty(
            3,
            len(self.host_table),
            dtype=torch.int32,
            pin_memory=self._backend.device.type == "cuda",
        )
        first_rows, first_pages, lengths = host.copy_(self.host_table[:, :3].T)
        wrapper.plan(
            qo_indptr=first_rows,
            paged_kv_indptr=first_pages,
            paged_kv_indices=self.pages()[: int(first_pages[-1])],
            paged_kv_last_page_len=lengths[:-1].sub_(1).remainder_(self._page_size).add_(1),
            num_qo_heads=layers.heads,
            num_kv_heads=layers.kv_heads,
            head_dim_qk=layers.size,
            page_size=self._page_size,
            causal=self._causal,
            sm_scale=layers.scale,
            window_left=layers.window - 1 if layers.window else -1,
            q_data_type=layers.dtype,
            kv_data_type=layers.dtype,
        )
        self._planned.add(layers)
