"""FlashInfer's paged attention, which hands what it cannot do to the Triton kernel.

Its prefill wrapper also serves decoding: for grouped heads, its decode wrapper runs the same
kernel.
"""

import importlib.util
import os
import shutil
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..choice import warn_once
from ..compilation import note_compilation
from .base import Attend, Backend, Plan, Spans, Stage
from .triton import TritonPlan

_WORKSPACE_BYTES = 128 << 20
_WRAPPER_BYTES = 8 << 20  # each wrapper allocates this for its plan
_HEAD_SIZES = (64, 128, 256)


def workspace_bytes(graph_sizes: int) -> int:
    """Returns what one engine needs: a wrapper for each graph size, and one for eager steps."""
    return _WORKSPACE_BYTES + (graph_sizes + 1) * _WRAPPER_BYTES


def _put_ninja_on_path() -> None:
    """Lets FlashInfer find ninja, which it runs by name.

    pip installs ninja in the environment, which is on PATH only if it was activated.
    """
    if shutil.which("ninja") or not importlib.util.find_spec("ninja"):
        return
    folder = importlib.import_module("ninja").BIN_DIR
    if folder:
        os.environ["PATH"] = os.pathsep.join([*os.get_exec_path(), folder])


class _LayerSpec(NamedTuple):
    """What layers must have in common to share a wrapper's plan."""

    heads: int
    kv_heads: int
    size: int
    dtype: torch.dtype
    window: int | None
    scale: float | None


class _GraphShape(NamedTuple):
    """The sizes that a fixed plan's buffers are made for."""

    rows: int
    spans: int
    max_pages: int


class FlashInferBackend(Backend):
    """Owns FlashInfer's workspace and wrappers, which outlive the plans that use them."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.wrappers: dict[Hashable, dict[_LayerSpec, Any]] = {}
        """A graph reads its wrappers' buffers, so each fixed shape of step has its own.

        None marks the layers that are left to the Triton kernel.
        """
        self._workspace: Tensor | None = None

    def plan(self, spans: Spans, page_size: int, stage: Stage, fixed: bool) -> Plan:
        return _FlashInferPlan(self, spans, page_size, stage, fixed)

    def new_wrapper(self, shape: _GraphShape | None) -> Any:
        """Makes a wrapper for graphs of this shape, or with None, for eager steps."""
        note_compilation()
        if self._workspace is None:
            _put_ninja_on_path()
            self._workspace = torch.zeros(_WORKSPACE_BYTES, dtype=torch.uint8, device=self.device)
        options = self._graph_options(shape) if shape else {}
        wrapper_class = importlib.import_module("flashinfer").BatchPrefillWithPagedKVCacheWrapper
        # With the backend "auto", a later plan might choose another kernel than a graph holds.
        return wrapper_class(self._workspace, kv_layout="NHD", backend="fa2", **options)

    def _graph_options(self, shape: _GraphShape) -> dict[str, object]:
        def buffer(length: int) -> Tensor:
            return torch.zeros(length, dtype=torch.int32, device=self.device)

        return {
            "qo_indptr_buf": buffer(shape.spans + 1),
            "paged_kv_indptr_buf": buffer(shape.spans + 1),
            "paged_kv_indices_buf": buffer(shape.max_pages),
            "paged_kv_last_page_len_buf": buffer(shape.spans),
            "use_cuda_graph": True,
            "max_total_num_rows": shape.rows,
        }


class _FlashInferPlan(TritonPlan):
    """Plans FlashInfer's wrappers from the Triton plan's tables, which also serve the fallback."""

    def __init__(
        self,
        backend: FlashInferBackend,
        spans: Spans,
        page_size: int,
        stage: Stage,
        fixed: bool,
    ) -> None:
        super().__init__(spans, stage, fixed)
        self._backend = backend
        self._page_size = page_size
        self._shape: _GraphShape | None = None
        if fixed:
            rows = int(spans.queries.sum())
            self._shape = _GraphShape(rows, len(spans.lengths), self.capacity)
        # A single row sees everything either way.
        masks = set(spans.causal[spans.queries > 1].tolist())
        self._causal = True in masks
        self._mixes_masks = len(masks) > 1
        self.variant = frozenset(masks)
        self._wrappers = backend.wrappers.setdefault((self._shape, self.variant), {})
        self._planned: set[_LayerSpec] = set()

    def begin(self) -> Attend:
        fallback = super().begin()
        wrappers = self._wrappers

        def attend(
            query: Tensor, stored: Tensor, window: int | None, scale: float | None
        ) -> Tensor:
            _, heads, size = query.shape
            spec = _LayerSpec(heads, stored.shape[3], size, query.dtype, window, scale)
            if spec not in wrappers:
                wrappers[spec] = self._try_new_wrapper(spec)
            wrapper = wrappers[spec]
            if wrapper is None:
                return fallback(query, stored, window, scale)
            # Only an eager pass plans here. One comes before each capture, with this same object.
            if spec not in self._planned:
                self._plan(wrapper, spec)
            out: Tensor = wrapper.run(query, stored.unbind(2))
            return out.flatten(1)

        return attend

    def before_replay(self) -> None:
        for spec, wrapper in self._wrappers.items():
            if wrapper is not None:
                self._plan(wrapper, spec)

    def _try_new_wrapper(self, spec: _LayerSpec) -> Any:
        """Returns a planned wrapper, or None, with a warning, if FlashInfer cannot do this."""
        reason = self._unsupported_reason(spec)
        if not reason:
            try:
                wrapper = self._backend.new_wrapper(self._shape)
                self._plan(wrapper, spec)
                return wrapper
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # it compiles its kernels at first use, which needs nvcc
                reason = f"could not start ({type(error).__name__}: {error})"
        warn_once(f"FlashInfer {reason}, so the Triton kernel does that attention.")
        return None

    def _unsupported_reason(self, spec: _LayerSpec) -> str | None:
        if spec.dtype not in (torch.float16, torch.bfloat16):
            return f"takes no {spec.dtype}"
        if spec.size not in _HEAD_SIZES:
            return f"takes no heads of size {spec.size}"
        if self._mixes_masks:
            return "cannot have causal and bidirectional blocks in one step"
        if spec.window and self.variant == {False}:
            return "cannot slide a window over a bidirectional block"
        return None

    def _plan(self, wrapper: Any, spec: _LayerSpec) -> None:
        # FlashInfer reads the offsets on the host. The page numbers are passed on the device, or it
        # would wait for the device to copy them there.
        pinned = self._backend.device.type == "cuda"
        host = torch.empty(3, len(self.host_table), dtype=torch.int32, pin_memory=pinned)
        first_rows, first_pages, lengths = host.copy_(self.host_table[:, :3].T)
        total_pages = int(first_pages[-1])
        last_page_lengths = lengths[:-1].sub_(1).remainder_(self._page_size).add_(1)
        wrapper.plan(
            qo_indptr=first_rows,
            paged_kv_indptr=first_pages,
            paged_kv_indices=self.pages()[:total_pages],
            paged_kv_last_page_len=last_page_lengths,
            num_qo_heads=spec.heads,
            num_kv_heads=spec.kv_heads,
            head_dim_qk=spec.size,
            page_size=self._page_size,
            causal=self._causal,
            sm_scale=spec.scale,
            window_left=spec.window - 1 if spec.window else -1,
            q_data_type=spec.dtype,
            kv_data_type=spec.dtype,
        )
        self._planned.add(spec)
