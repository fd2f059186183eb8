"""Lays out one step of an autoregressive engine on the host, and stages its inputs."""

import functools
import itertools
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypedDict

from torch import Tensor

from ..kernels import attention
from ..kernels.attention import BLANK_PAGE, Attend, Backend, Plan, Span, int64_tensor
from .batch_scheduler import ExtendJob
from .device.staging import Piece, Staging
from .kv.cache import KVCache
from .sampling import Sampler, SamplerVariant, stage_sampling

_Span = tuple[int, int, Sequence[int], bool]
"""The fields of a `Span`: a request's rows, its length with them, its pages, and whether causal."""


class GraphSize(NamedTuple):
    """The size to which a batch is padded, so that a CUDA graph can run it."""

    requests: int
    rows: int


class BatchMetadata(TypedDict):
    """Plain data which, with the staged tensors, is all that a rank needs to launch a step."""

    spans: list[_Span]
    cross_spans: list[_Span]
    fixed: bool
    """Whether the batch is padded to a `GraphSize`."""
    samplers: list[SamplerVariant]
    inputs: list[str]


def stage_batch(
    batch: Sequence[ExtendJob], size: GraphSize | None, cache: KVCache, staging: Staging
) -> BatchMetadata:
    """Stages a batch's inputs.

    To fill a `size`, blank requests are added, which read and write no real request's entries.
    """
    fixed = size is not None
    counts = [job.next_rows for job in batch]
    blanks = [1] * (size.requests - len(batch)) if size else []  # the rows of each
    if size and blanks:
        blanks[-1] += size.rows - sum(counts) - len(blanks)
    blank_rows = sum(blanks)

    spans: list[_Span] = []
    slots: list[int] = []
    positions: list[int] = []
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
    slots += [cache.store.spare_slot] * blank_rows
    positions += [0] * blank_rows
    last_rows = [end - 1 for end in itertools.accumulate(counts + blanks)]
    staging.add(int64_tensor(slots + positions).view(2, -1))
    staging.add(int64_tensor(last_rows))

    # A blank request has the settings of the last real one.
    padded_batch = [*batch, *[batch[-1]] * len(blanks)]
    lengths = [span[1] for span in spans]
    by_sampler = zip(*(job.sampling for job in padded_batch), strict=True)
    samplers = [stage_sampling(settings, lengths, staging, fixed) for settings in by_sampler]
    row_names = _stage_row_inputs(batch, blank_rows, staging)
    for name in batch[0].once:
        values = [job.once[name] for job in padded_batch]
        staging.add_joined([each[None] if isinstance(each, Tensor) else [each] for each in values])

    return BatchMetadata(
        spans=spans,
        cross_spans=_cross_spans(batch, blanks),
        fixed=fixed,
        samplers=samplers,
        inputs=[*row_names, *batch[0].once],
    )


def _cross_spans(batch: Sequence[ExtendJob], blanks: list[int]) -> list[_Span]:
    spans: list[_Span] = [
        (job.next_rows, job.cross_length, job.cross.pages, False) for job in batch if job.cross
    ]
    if spans:
        spans += [(rows, 1, [BLANK_PAGE], False) for rows in blanks]
    return spans


def _stage_row_inputs(
    batch: Sequence[ExtendJob], blank_rows: int, staging: Staging
) -> Iterable[str]:
    """Stages each row input that any job has, and returns their names."""
    examples = {name: values for job in batch for name, values in job.rows.items()}
    for name, example in examples.items():
        pieces = [_next_rows_of(job, name, example) for job in batch]
        if blank_rows:
            pieces.append(_repeat_last_row(pieces[-1], blank_rows))
        staging.add_joined(pieces)
    return examples.keys()


def _next_rows_of(job: ExtendJob, name: str, example: Any) -> Piece:
    """The rows of an input that this step takes. If the job lacks the input, they are zeros."""
    if name not in job.rows:
        return example.new_zeros(job.next_rows, *example.shape[1:])
    if job.next_rows == job.count:
        return job.rows[name]
    return job.rows[name][job.done : job.done + job.next_rows]


def _repeat_last_row(piece: Piece, rows: int) -> Piece:
    """Padding repeats a real row, since a zero may not be a valid input."""
    if isinstance(piece, Tensor):
        return piece[-1:].expand(rows, *piece.shape[1:])
    return [piece[-1]] * rows


class BatchLayout:
    """Reads what `stage_batch` added, in its order, and adds the plans for attention."""

    def __init__(
        self, metadata: BatchMetadata, cache: KVCache, backends: Sequence[Backend], staging: Staging
    ) -> None:
        staged = map(staging.reader, range(len(staging)))
        self.cache = cache
        self.slots_and_positions = next(staged)
        self.last_rows = next(staged)
        self.samplers = [Sampler(variant, staged) for variant in metadata["samplers"]]
        self.inputs = dict(zip(metadata["inputs"], staged, strict=True))

        # A plan for self-attention, then one for cross-attention if the batch has any.
        self.plans: list[tuple[Plan, list[Span]]] = []
        span_lists = (metadata["spans"], metadata["cross_spans"])
        for backend, plain_spans in zip(backends, span_lists, strict=True):
            if plain_spans:
                spans = list(map(Span._make, plain_spans))
                plan = backend.plan(spans, cache.page_size, staging.add, metadata["fixed"])
                self.plans.append((plan, spans))

        self.variant: Hashable | None = None
        if metadata["fixed"]:
            plan_variants = [plan.variant for plan, _ in self.plans]
            self.variant = (*self.inputs, *plan_variants, *metadata["samplers"])

    def begin_attention(self) -> list[Attend]:
        """Returns a function for each plan, for one pass over the layers."""
        attends = []
        for plan, spans in self.plans:
            begin_plain = functools.partial(
                attention.reference_attend, spans, self.cache.page_size, self.cache.device
            )
            attends.append(attention.with_comparison(plan.begin(), begin_plain))
        return attends

    def before_replay(self) -> None:
        for plan, _ in self.plans:
            plan.before_replay()

    def arguments(self) -> Mapping[str, Tensor]:
        return {name: read() for name, read in self.inputs.items()}
