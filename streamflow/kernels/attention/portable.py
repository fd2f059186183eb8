"""Attention by gathering pages, or on a CPU straight from them. With no C, it is the reference."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from .. import native
from . import dense, paged
from .base import Attend, Backend, Plan, Span, Stage, integers, used_pages

_SHORT_CONTEXT = 256


def shape_class(queries: int, length: int) -> tuple[int, int]:
    """Neighbouring spans of one class share a call.

    Padding within a class at most doubles a long context.
    """
    return queries, max(length, _SHORT_CONTEXT).bit_length()


class _Group:
    """Sequences with `queries` rows each. pages: [sequences, pages each]; the others:
    [sequences].
    """

    def __init__(
        self, queries: int, pages: Tensor, lengths: Tensor, causal: Tensor, first: Tensor | None
    ) -> None:
        self.queries = queries
        self.count = len(pages)
        self._pages = pages.flatten()
        self._lengths = lengths
        self._causal = causal
        self._first = first
        self._in_c = (
            paged.Sequences(queries, pages, lengths, causal, first)
            if pages.is_cpu and native.kernels
            else None
        )
        self._biases: dict[int | None, Tensor] = {}

    def attend(
        self, query: Tensor, stored: Tensor, window: int | None, scale: float | None
    ) -> Tensor:
        if self._in_c and paged.fits(query, stored):
            values = stored.data_ptr() + stored.stride(2) * stored.itemsize
            return self._in_c.attend(query, stored, values, window, scale)

        rows, heads, size = query.shape
        kv_heads = stored.shape[3]
        key, value = (
            stored.index_select(0, self._pages).view(self.count, -1, 2, kv_heads, size).unbind(2)
        )
        query = query.view(self.count, self.queries, heads, size)
        if window not in self._biases:
            start, stop = self._visible_runs(window)[:, None].split(1, -1)
            entries = torch.arange(key.shape[1], device=key.device)
            self._biases[window] = torch.where(
                (start <= entries) & (entries < stop), 0.0, -torch.inf
            ).to(query.dtype)
        # The heads that share a key become its queries, so each key is read once.
        if self.queries == 1:
            folded = query.view(self.count, kv_heads, -1, size)
            (key, value) = (x.transpose(1, 2) for x in (key, value))
            mixed = F.scaled_dot_product_attention(
                folded, key, value, self._biases[window], scale=scale
            )
        else:
            mixed = dense.attend_in_torch(query, key, value, self._biases[window], scale)
        return mixed.reshape(rows, -1)

    def _visible_runs(self, window: int | None) -> Tensor:
        """[sequences, queries, (start, stop)]"""
        lengths = self._lengths[:, None]
        after_own = lengths + torch.arange(1 - self.queries, 1, device=lengths.device)
        start = torch.zeros_like(after_own) if window is None else after_own - window
        if self._first is not None:
            start = start.maximum(self._first.view(-1, 1))
        return torch.stack((start, torch.where(self._causal[:, None], after_own, lengths)), -1)


class _TorchPlan(Plan):
    def __init__(self, spans: Sequence[Span], page_size: int, stage: Stage, fixed: bool) -> None:
        self._groups = []
        for _, members in itertools.groupby(
            spans, lambda span: fixed or shape_class(span.queries, span.length)
        ):
            group = list(members)
            most = -(-max(span.length for span in group) // page_size)
            if fixed:
                most = max(1 << (most - 1).bit_length(), _SHORT_CONTEXT // page_size)
            pages = integers(used_pages(group, page_size, most)).view(-1, most)
            lengths = integers([s.length for s in group])
            causal = integers([s.causal for s in group]).bool()
            self._groups.append((group[0].queries, stage(pages), stage(lengths), stage(causal)))

    def begin(self) -> Attend:
        groups = [
            _Group(queries, pages(), lengths(), causal(), None)
            for queries, pages, lengths, causal in self._groups
        ]
        rows = [group.count * group.queries for group in groups]

        def attend(
            query: Tensor, stored: Tensor, window: int | None, scale: float | None
        ) -> Tensor:
            parts = zip(groups, query.split(rows), strict=True)
            return torch.cat([group.attend(part, stored, window, scale) for group, part in parts])

        return groups[0].attend if len(groups) == 1 else attend


class TorchBackend(Backend):
    captures_prompts = False

    def plan(self, spans: Sequence[Span], page_size: int, stage: Stage, fixed: bool) -> Plan:
        return _TorchPlan(spans, page_size, stage, fixed)


def attend_within_pages(
    count: int, queries: int, length: int, first: Tensor | None, device: torch.device
) -> Attend:
    pages = torch.arange(count, device=device)
    causal = torch.ones_like(pages, dtype=torch.bool)
    return _Group(queries, pages[:, None], torch.full_like(pages, length), causal, first).attend
