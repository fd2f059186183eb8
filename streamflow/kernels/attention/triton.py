"""Plans for our own GPU kernel, which takes any mask, head size and dtype."""

import functools
from collections.abc import Sequence

import numpy as np
import torch

from ..choice import triton_kernels
from .base import Attend, Backend, Plan, Span, Stage, used_pages

_MIN_FIXED_PAGES = 1 << 15


class TritonPlan(Plan):
    """Holds the two tensors that the Triton kernel reads.

    `pages` lists all the spans' pages. `table` has a row for each span: its first row, first page,
    length and causal flag. One more row says where a further span would start.
    """

    def __init__(self, spans: Sequence[Span], page_size: int, stage: Stage, fixed: bool) -> None:
        table = np.zeros((len(spans) + 1, 4), np.int32)
        table[:-1, 2] = [span.length for span in spans]
        table[:-1, 3] = [span.causal for span in spans]
        page_counts = -(-table[:-1, 2] // page_size)
        table[1:, 0] = np.cumsum([span.queries for span in spans])
        table[1:, 1] = np.cumsum(page_counts)

        used = used_pages(spans, page_size)
        self.capacity = len(used)
        if fixed:
            self.capacity = max(_MIN_FIXED_PAGES, 1 << len(used).bit_length())
        pages = np.zeros(self.capacity, np.int32)
        pages[: len(used)] = used

        self.host_table = torch.from_numpy(table)
        self.table = stage(self.host_table)
        self.pages = stage(torch.from_numpy(pages))

    def begin(self) -> Attend:
        return functools.partial(triton_kernels().attend, table=self.table(), pages=self.pages())


class TritonBackend(Backend):
    def plan(self, spans: Sequence[Span], page_size: int, stage: Stage, fixed: bool) -> Plan:
        return TritonPlan(spans, page_size, stage, fixed)
