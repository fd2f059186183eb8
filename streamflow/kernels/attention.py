"""Attention over paged keys and values.

A plan is built on the host, once for all layers. Running it reads nothing back from the device.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from . import native

BLANK_PAGE = 0
"""Always zero. It pads page lists, since a masked NaN in someone else's page would still poison the sum."""

_SHORT_CONTEXT = 256


class Span(NamedTuple):
    """`queries` consecutive rows of a step, which attend to the first `length` entries stored in `pages`."""

    queries: int
    length: int
    pages: Sequence[int]
    causal: bool


def shape_class(queries: int, length: int) -> tuple[int, int]:
    """Neighbouring spans of one class share a call. Padding within a class at most doubles a long context."""
    return queries, max(length, _SHORT_CONTEXT).bit_length()


def store_entries(slots: Tensor, indices: Tensor, key: Tensor, value: Tensor) -> None:
    """Write [rows, kv_heads, size] keys and values to those indices of slots [entries, 2, kv_heads, size]."""
    key_stride, value_stride = native.row_stride(key), native.row_stride(value)
    rows, heads, size = key.shape
    fits = value.shape == key.shape and slots.shape[2:] == (heads, size) and indices.numel() == rows
    if key_stride and value_stride and fits and native.takes(slots):
        sources = key.data_ptr(), key_stride, value.data_ptr(), value_stride
        native.kernels.store(slots.data_ptr(), indices.data_ptr(), *sources, rows, heads * size)
    else:
        slots.index_copy_(0, indices, torch.stack((key, value), 1))


class _Group:
    """Sequences with `queries` rows each. pages: [sequences, pages each]; the others: [sequences]."""

    def __init__(self, queries: int, pages: Tensor, lengths: Tensor, causal: Tensor, first: Tensor | None) -> None:
        self.queries, (self.count, self._pages_each) = queries, pages.shape
        self._pages, self._lengths, self._causal, self._first = pages.flatten(), lengths, causal, first
        self._biases: dict[int | None, Tensor] = {}

    @classmethod
    def of(cls, spans: list[Span], page_size: int, device: torch.device) -> "_Group":
        used = [list(span.pages[: -(-span.length // page_size)]) for span in spans]
        most = max(map(len, used))
        pages = torch.tensor([pages + [BLANK_PAGE] * (most - len(pages)) for pages in used]).to(device)
        lengths = torch.tensor([span.length for span in spans]).to(device)
        return cls(spans[0].queries, pages, lengths, torch.tensor([span.causal for span in spans]).to(device), None)

    def attend(self, query: Tensor, stored: Tensor, window: int | None, scale: float | None) -> Tensor:
        (rows, heads, size), (_, page_size, _, kv_heads, stored_size) = query.shape, stored.shape
        single = self.queries == 1
        if (
            single
            and self._first is None
            and (rows, size) == (self.count, stored_size)
            and native.takes(stored)
            and (stride := native.row_stride(query))
        ):
            out = torch.empty(rows, heads * size)
            pages = self._pages.data_ptr(), self._pages_each, self._lengths.data_ptr()
            sizes = rows, heads, size, kv_heads, page_size, window or 0, scale or size**-0.5
            native.kernels.attend(out.data_ptr(), query.data_ptr(), stride, stored.data_ptr(), *pages, *sizes)
            return out

        if window not in self._biases:
            self._biases[window] = self._bias(self._pages_each * page_size, window).to(query.dtype)
        bias = self._biases[window]
        gathered = stored.index_select(0, self._pages).view(self.count, -1, 2, kv_heads, size)
        key, value = gathered.permute(2, 0, 3, 1, 4).unbind()
        if single:
            # The heads that share a key become its queries, so each key is read once.
            folded = query.view(self.count, kv_heads, -1, size)
            return F.scaled_dot_product_attention(folded, key, value, bias, scale=scale).reshape(rows, -1)
        query = query.view(self.count, self.queries, heads, size).transpose(1, 2)
        mixed = F.scaled_dot_product_attention(query, key, value, bias, scale=scale, enable_gqa=heads != kv_heads)
        return mixed.transpose(1, 2).reshape(rows, -1)

    def _bias(self, entries: int, window: int | None) -> Tensor:
        """[spans, 1, queries, entries]"""
        lengths, device = self._lengths.view(-1, 1, 1, 1), self._lengths.device
        keys = torch.arange(entries, device=device)
        own_entry = lengths + torch.arange(-self.queries, 0, device=device).view(-1, 1)
        visible = keys < torch.where(self._causal.view(-1, 1, 1, 1), own_entry + 1, lengths)
        if self._first is not None:
            visible &= keys >= self._first.view(-1, 1, 1, 1)
        return torch.where(visible if window is None else visible & (keys > own_entry - window), 0.0, -torch.inf)


class AttentionPlan:
    def __init__(self, spans: Sequence[Span], page_size: int, device: torch.device) -> None:
        classes = itertools.groupby(spans, key=lambda span: shape_class(span.queries, span.length))
        self._groups = [_Group.of(list(group), page_size, device) for _, group in classes]
        self._rows = [group.count * group.queries for group in self._groups]

    @classmethod
    def of_whole_pages(cls, pages: Tensor, queries: int, length: int, first: Tensor | None) -> "AttentionPlan":
        """Causal, with each sequence in one page and hidden before its `first` entry. A step may build this one."""
        plan = cls((), 0, pages.device)
        causal = torch.ones_like(pages, dtype=torch.bool)
        plan._groups = [_Group(queries, pages[:, None], torch.full_like(pages, length), causal, first)]
        return plan

    def run(self, query: Tensor, stored: Tensor, window: int | None = None, scale: float | None = None) -> Tensor:
        """query [rows, heads, size], stored [pages, page_size, 2, kv_heads, size] -> [rows, heads * size]."""
        if len(self._groups) == 1:
            return self._groups[0].attend(query, stored, window, scale)
        parts = zip(self._groups, query.split(self._rows), strict=True)
        return torch.cat([group.attend(rows, stored, window, scale) for group, rows in parts])
