"""One step of an autoregressive engine: its layout on the host, and what `forward` sees of it."""

import itertools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from ..kernels import attention
from ..kernels.attention import BLANK_PAGE, Attend, Backend, Plan, Span
from ..kernels.rowwise import store_entries
from .kv_cache import KVCache
from .sampling import Sampler
from .scheduler import Extension
from .staging import Staging


class Size(NamedTuple):
    requests: int
    rows: int


class Layout:
    """A batch as tensors. To fill a `size`, blank requests are added, which read and write no request's entries."""

    def __init__(
        self,
        batch: Sequence[Extension],
        size: Size | None,
        cache: KVCache,
        backends: Sequence[Backend],
        staging: Staging,
    ) -> None:
        self.cache = cache
        counts = [job.next_rows for job in batch]
        blanks = [1] * (size.requests - len(batch)) if size else []
        if size and blanks:
            blanks[-1] += size.rows - sum(counts) - len(blanks)
        spans: list[Span] = []
        slots: list[int] = []
        positions: list[int] = []
        for job in batch:
            start, stop = job.lineage.length, job.lineage.length + job.next_rows
            spans.append(Span(job.next_rows, stop, job.lineage.pages, job.causal))
            slots += cache.slots(job.lineage, start, stop)
            positions += range(start, stop)
        causal = all(span.causal for span in spans if span.queries > 1)
        spans += [Span(rows, rows, [BLANK_PAGE] * cache.pages_for(rows), causal) for rows in blanks]
        self.places = staging.add(
            torch.tensor([slots + [cache.spare_slot] * sum(blanks), positions + [0] * sum(blanks)])
        )
        self.last_rows = staging.add(torch.tensor([end - 1 for end in itertools.accumulate(counts + blanks)]))

        crossed = [Span(job.next_rows, job.cross_length, job.cross.pages, False) for job in batch if job.cross]
        crossed += [Span(rows, 1, [BLANK_PAGE], False) for rows in blanks if crossed]
        self.plans = [
            (backend.plan(each, cache.page_size, staging.add, size is not None), each)
            for backend, each in zip(backends, (spans, crossed), strict=True)
            if each
        ]
        requests, lengths = [*batch, *[batch[-1]] * len(blanks)], [span.length for span in spans]
        settings = zip(*(job.sampling for job in requests), strict=True)
        self.samplers = [Sampler(each, lengths, staging, size is not None) for each in settings]

        self.inputs = {}
        for name, example in {name: values for job in batch for name, values in job.rows.items()}.items():
            pieces = [_taken(job, name, example) for job in batch]
            self.inputs[name] = staging.add_joined([*pieces, _repeated(pieces[-1], sum(blanks))] if blanks else pieces)
        for name in batch[0].once:
            values = [job.once[name] for job in requests]
            self.inputs[name] = staging.add_joined([v[None] if isinstance(v, Tensor) else [v] for v in values])

    @property
    def variant(self) -> Hashable:
        return *self.inputs, *(plan.variant for plan, _ in self.plans), *(sampler.variant for sampler in self.samplers)

    def before_replay(self) -> None:
        for plan, _ in self.plans:
            plan.before_replay()

    def arguments(self) -> Mapping[str, Tensor]:
        return {name: read() for name, read in self.inputs.items()}


def _taken(job: Extension, name: str, example: Any) -> Any:
    if name in job.rows:
        return job.rows[name][job.done : job.done + job.next_rows]
    return example.new_zeros(job.next_rows, *example.shape[1:])


def _repeated(piece: Any, rows: int) -> Any:
    """A real row, since a zero may be no valid input."""
    return piece[-1:].expand(rows, *piece.shape[1:]) if isinstance(piece, Tensor) else [piece[-1]] * rows


class TokenStep:
    """What `forward` needs to treat the rows of several requests, laid end to end, as separate sequences."""

    positions: Tensor
    """[rows]: each row's index in its context. A model whose positions differ passes its own as a row input."""
    last_rows: Tensor
    """[requests]: the index of each request's last row."""

    def __init__(self, layout: Layout) -> None:
        self._cache, self._samplers = layout.cache, layout.samplers
        self._slots, self.positions = layout.places().unbind()
        self.last_rows = layout.last_rows()
        self._attends = [self._begin(*each) for each in layout.plans]

    @property
    def owners(self) -> Tensor:
        """[rows]: the index of each row's request, with which to spread a `once` input over its rows."""
        return torch.searchsorted(self.last_rows, torch.arange(len(self.positions), device=self.positions.device))

    def attend(
        self,
        layer: int,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        window: int | None = None,
        scale: float | None = None,
    ) -> Tensor:
        """Store this layer's keys and values, then attend. [rows, heads, size] each -> [rows, heads * size].

        With `window`, a row sees only that many entries, itself included.
        """
        store_entries(self._cache.layer_slots[layer], self._slots, key, value)
        return self._attends[0](query, self._cache.layer_pages[layer], window, scale)

    def cross_attend(self, layer: int, query: Tensor, scale: float | None = None) -> Tensor:
        """Attend to the whole of each request's `cross` context."""
        return self._attends[1](query, self._cache.layer_pages[layer], None, scale)

    def record(self, values: Tensor) -> None:
        """Keep [rows, record_width] beside the rows' entries, for `KVContext.records`."""
        shape = self._cache.shape
        layers = self._cache.layer_slots[shape.layers :]
        padded = F.pad(values, (0, len(layers) * 2 * shape.heads * shape.head_size - shape.record_width))
        parts = padded.view(-1, len(layers), 2, shape.heads, shape.head_size).unbind(1)
        for slots, part in zip(layers, parts, strict=True):
            store_entries(slots, self._slots, *part.unbind(1))

    def sample(self, logits: Tensor, draw: int = 0, sampler: int = 0) -> Tensor:
        """[requests, vocabulary] -> [requests]. A step that samples several times gives each a different `draw`.

        `sampler` picks among the settings of jobs that have several.
        """
        return self._samplers[sampler].sample(logits, draw)

    def _begin(self, plan: Plan, spans: list[Span]) -> Attend:
        return attention.checked(
            plan.begin(), lambda: attention.plainly(spans, self._cache.page_size, self._cache.device)
        )
