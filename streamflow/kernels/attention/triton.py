"""Plans for our own GPU kernel, which takes any mask, head size and dtype."""

import functools

import numpy as np
import torch

from ..choice import triton_kernels
from .base import Attend, Backend, Plan, Spans, Stage

_MIN_FIXED_PAGES = 1 << 15


class TritonPlan(Plan):
    """Holds the two tensors that the Triton kernel reads.

    `pages` lists all the spans' pages. `table` has a row for each span: its first row, first page,
    length and causal flag. One more row says where a further span would start.
    """

    def __init__(self, spans: Spans, stage: Stage, fixed: bool) -> None:
        table = np.zeros((len(spans.lengths) + 1, 4), np.int32)
        table[1:, 0] = spans.queries.cumsum()
        table[:, 1] = spans.page_starts
        table[:-1, 2] = spans.lengths
        table[:-1, 3] = spans.causal

        used = len(spans.pages)
        self.capacity = used
        if fixed:
            self.capacity = max(_MIN_FIXED_PAGES, 1 << used.bit_length())
        pages = np.zeros(self.capacity, np.int32)
        pages[:used] = spans.pages

        self.host_table = torch.from_numpy(table)
        self.table = stage(self.host_table)
        self.pages = stage(torch.from_numpy(pages))

    def begin(self) -> Attend:
        return functools.partial(triton_kernels().attend, table=self.table(), pages=self.pages())


class TritonBackend(Backend):
    def plan(self, spans: Spans, page_size: int, stage: Stage, fixed: bool) -> Plan:
        return TritonPlan(spans, stage, fixed)
