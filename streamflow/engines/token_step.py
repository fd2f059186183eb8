"""One step of an autoregressive engine: its layout on the host, and what `forward` sees of it."""

import itertools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple, TypedDict

import torch
from torch import Tensor
from torch.nn import functional as F

from ..kernels import attention
from ..kernels.attention import BLANK_PAGE, Attend, Backend, Plan, Span, integers
from ..kernels.rowwise import store_entries
from .device.staging import Staging
from .kv.cache import KVCache
from .sampling import Path, Sampler, stage_sampling
from .scheduler import ExtendJob

_Span = tuple[int, int, Sequence[int], bool]


class Size(NamedTuple):
    requests: int
    rows: int


class BatchMetadata(TypedDict):
    """Plain data which, with the staged tensors, is all that a rank needs to launch a step."""

    spans: list[_Span]
    crossed: list[_Span]
    fixed: bool
    samplers: list[Path]
    inputs: list[str]


def stage_batch(
    batch: Sequence[ExtendJob], size: Size | None, cache: KVCache, staging: Staging
) -> BatchMetadata:
    """To fill a `size`, blank requests are added, which read and write no request's entries."""
    counts = [job.next_rows for job in batch]
    blanks = [1] * (size.requests - len(batch)) if size else []
    if size and blanks:
        blanks[-1] += size.rows - sum(counts) - len(blanks)
    spans = list[_Span]()
    slots = list[int]()
    positions = list[int]()
    page_size = cache.page_size
    for job, count in zip(batch, counts, strict=True):
        start = job.sequence.length
        pages = job.sequence.pages
        spans.append((count, start + count, pages, job.causal))
        for entry in range(start, start + count):
            slots.append(pages[entry // page_size] * page_size + entry % page_size)
            positions.append(entry)
    causal = all(job.causal for job in batch if job.next_rows > 1)
    spans += [(rows, rows, [BLANK_PAGE] * cache.pages_for(rows), causal) for rows in blanks]
    crossed: list[_Span] = [
        (job.next_rows, job.cross_length, job.cross.pages, False) for job in batch if job.cross
    ]
    crossed += [(rows, 1, [BLANK_PAGE], False) for rows in blanks if crossed]

    staging.add(
        integers(
            slots + [cache.store.spare_slot] * sum(blanks) + positions + [0] * sum(blanks)
        ).view(2, -1)
    )
    staging.add(integers([end - 1 for end in itertools.accumulate(counts + blanks)]))
    requests = [*batch, *[batch[-1]] * len(blanks)]
    lengths = [span[1] for span in spans]
    settings = zip(*(job.sampling for job in requests), strict=True)
    samplers = [stage_sampling(each, lengths, staging, size is not None) for each in settings]
    examples = {name: values for job in batch for name, values in job.rows.items()}
    for name, example in examples.items():
        pieces = [_taken(job, name, example) for job in batch]
        staging.add_joined([*pieces, _repeated(pieces[-1], sum(blanks))] if blanks else pieces)
    for name in batch[0].once:
        values = [job.once[name] for job in requests]
        staging.add_joined([v[None] if isinstance(v, Tensor) else [v] for v in values])
    inputs = [*examples, *batch[0].once]
    return BatchMetadata(
        spans=spans, crossed=crossed, fixed=size is not None, samplers=samplers, inputs=inputs
    )


class BatchLayout:
    """Reads what `stage_batch` added, in its order, and adds the plans for attention."""

    def __init__(
        self, metadata: BatchMetadata, cache: KVCache, backends: Sequence[Backend], staging: Staging
    ) -> None:
        staged = map(staging.reader, range(len(staging)))
        self.cache = cache
        self.places = next(staged)
        self.last_rows = next(staged)
        self.samplers = [Sampler(path, staged) for path in metadata["samplers"]]
        self.inputs = dict(zip(metadata["inputs"], staged, strict=True))
        spans = [list(map(Span._make, each)) for each in (metadata["spans"], metadata["crossed"])]
        self.plans = [
            (backend.plan(each, cache.page_size, staging.add, metadata["fixed"]), each)
            for backend, each in zip(backends, spans, strict=True)
            if each
        ]
        variant = *self.inputs, *(plan.variant for plan, _ in self.plans), *metadata["samplers"]
        self.variant: Hashable | None = variant if metadata["fixed"] else None

    def before_replay(self) -> None:
        for plan, _ in self.plans:
            plan.before_replay()

    def arguments(self) -> Mapping[str, Tensor]:
        return {name: read() for name, read in self.inputs.items()}


def _taken(job: ExtendJob, name: str, example: Any) -> Any:
    if name in job.rows:
        return (
            job.rows[name]
            if job.next_rows == job.count
            else job.rows[name][job.done : job.done + job.next_rows]
        )
    return example.new_zeros(job.next_rows, *example.shape[1:])


def _repeated(piece: Any, rows: int) -> Any:
    """A real row, since a zero may be no valid input."""
    return (
        piece[-1:].expand(rows, *piece.shape[1:])
        if isinstance(piece, Tensor)
        else [piece[-1]] * rows
    )


class TokenStep:
    """What `forward` needs to treat the rows of several requests, laid end to end, as separate
    sequences.
    """

    positions: Tensor
    """[rows]: each row's index in its context.

    A model whose positions differ passes its own as a row input.
    """
    last_rows: Tensor
    """[requests]: the index of each request's last row."""

    def __init__(self, layout: BatchLayout) -> None:
        self._cache = layout.cache
        self._store = layout.cache.store
        self._samplers = layout.samplers
        self._slots, self.positions = layout.places().unbind()
        self.last_rows = layout.last_rows()
        self._attends = [self._begin(*each) for each in layout.plans]

    @property
    def owners(self) -> Tensor:
        """[rows]: the index of each row's request, with which to spread a `once` input over its
        rows.
        """
        return torch.searchsorted(
            self.last_rows, torch.arange(len(self.positions), device=self.positions.device)
        )

    def attend(
        self,
        layer: int,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        window: int | None = None,
        scale: float | None = None,
    ) -> Tensor:
        """Store this layer's keys and values, then attend. [rows, heads, size] each -> [rows, heads
        * size].

        With `window`, a row sees only that many entries, itself included.
        """
        store_entries(self._store.layer_slots[layer], self._slots, key, value)
        return self._attends[0](query, self._store.layer_pages[layer], window, scale)

    def cross_attend(self, layer: int, query: Tensor, scale: float | None = None) -> Tensor:
        """Attend to the whole of each request's `cross` context."""
        return self._attends[1](query, self._store.layer_pages[layer], None, scale)

    def record(self, values: Tensor) -> None:
        """Keep [rows, record_width] beside the rows' entries, for `KVContext.records`."""
        shape = self._cache.shape
        own = self._store.heads
        layers = self._store.layer_slots[shape.layers :]
        padded = F.pad(
            values, (0, len(layers) * 2 * shape.heads * shape.head_size - shape.record_width)
        )
        parts = padded.view(-1, len(layers), 2, shape.heads, shape.head_size).narrow(
            3, own.start, len(own)
        )
        for slots, part in zip(layers, parts.unbind(1), strict=True):
            store_entries(slots, self._slots, *part.unbind(1))

    def sample(self, logits: Tensor, draw: int = 0, sampler: int = 0) -> Tensor:
        """[requests, vocabulary] -> [requests].

        A step that samples several times gives each a different `draw`.

        `sampler` picks among the settings of jobs that have several.
        """
        return self._samplers[sampler].sample(logits, draw)

    def _begin(self, plan: Plan, spans: list[Span]) -> Attend:
        return attention.checked(
            plan.begin(),
            lambda: attention.plainly(spans, self._cache.page_size, self._cache.device),
        )
