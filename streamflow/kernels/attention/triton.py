"""Plans for our own GPU kernel, which takes any mask, head size and dtype."""

import functools
import itertools
from collections.abc import Sequence

import numpy as np
import torch

from ..choice import triton_kernels
from .base import Attend, Backend, Plan, Span, Stage

_FIXED_PAGES = 1 << 15


class TritonPlan(Plan):
    """`pages` lists all the spans' pages. `table` has each span's first row, first page, length and causal flag, and
    then a row for where a further span would start."""

    def __init__(self, spans: Sequence[Span], page_size: int, stage: Stage, fixed: bool) -> None:
        used = [span.pages[: -(-span.length // page_size)] for span in spans]
        table = np.zeros((len(spans) + 1, 4), np.int32)
        table[1:, :2] = np.cumsum([(span.queries, len(pages)) for span, pages in zip(spans, used, strict=True)], 0)
        table[:-1, 2:] = [(span.length, span.causal) for span in spans]
        count = int(table[-1, 1])
        pages = np.zeros(max(_FIXED_PAGES, 1 << count.bit_length()) if fixed else count, np.int32)
        pages[:count] = np.fromiter(itertools.chain.from_iterable(used), np.int32, count)
        self.host_table, self.capacity = torch.from_numpy(table), len(pages)
        self.table, self.pages = stage(self.host_table), stage(torch.from_numpy(pages))

    def begin(self) -> Attend:
        return functools.partial(triton_kernels().attend, table=self.table(), pages=self.pages())


class TritonBackend(Backend):
    def plan(self, spans: Sequence[Span], page_size: int, stage: Stage, fixed: bool) -> Plan:
        return TritonPlan(spans, page_size, stage, fixed)
