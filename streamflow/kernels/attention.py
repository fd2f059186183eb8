"""Attention over paged keys and values, in plain torch.

A plan is built on the host, once for all layers. Running it reads nothing back from the device.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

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


class _Group:
    def __init__(self, spans: list[Span], page_size: int, device: torch.device) -> None:
        self.count, self.queries = len(spans), spans[0].queries
        used = [list(span.pages[: -(-span.length // page_size)]) for span in spans]
        width = max(map(len, used))
        self.pages = torch.tensor([p for pages in used for p in pages + [BLANK_PAGE] * (width - len(pages))]).to(device)
        lengths = torch.tensor([span.length for span in spans]).to(device).view(-1, 1, 1, 1)
        causal = torch.tensor([span.causal for span in spans]).to(device).view(-1, 1, 1, 1)
        keys = torch.arange(width * page_size, device=device)
        own_entry = lengths + torch.arange(-self.queries, 0, device=device).view(-1, 1)
        self._distance = own_entry - keys  # [spans, 1, queries, keys]
        self._visible = torch.where(causal, self._distance >= 0, keys < lengths)
        self._biases: dict[int | None, Tensor] = {}

    def attend(self, query: Tensor, stored: Tensor, window: int | None, scale: float | None) -> Tensor:
        if window not in self._biases:
            visible = self._visible if window is None else self._visible & (self._distance < window)
            self._biases[window] = torch.where(visible, 0.0, -torch.inf).to(query.dtype)
        bias = self._biases[window]
        (_, heads, size), kv_heads = query.shape, stored.shape[3]
        gathered = stored.index_select(0, self.pages).view(self.count, -1, 2, kv_heads, size)
        key, value = gathered.permute(2, 0, 3, 1, 4).unbind()
        if self.queries == 1:
            # The heads that share a key become its queries, so each key is read once.
            folded = query.view(self.count, kv_heads, -1, size)
            return F.scaled_dot_product_attention(folded, key, value, bias, scale=scale).reshape(self.count, -1)
        query = query.view(self.count, self.queries, heads, size).transpose(1, 2)
        mixed = F.scaled_dot_product_attention(query, key, value, bias, scale=scale, enable_gqa=heads != kv_heads)
        return mixed.transpose(1, 2).reshape(self.count * self.queries, -1)


class AttentionPlan:
    def __init__(self, spans: Sequence[Span], page_size: int, device: torch.device) -> None:
        classes = itertools.groupby(spans, key=lambda span: shape_class(span.queries, span.length))
        self._groups = [_Group(list(group), page_size, device) for _, group in classes]
        self._rows = [group.count * group.queries for group in self._groups]

    def run(self, query: Tensor, stored: Tensor, window: int | None = None, scale: float | None = None) -> Tensor:
        """query [rows, heads, size], stored [pages, page_size, 2, kv_heads, size] -> [rows, heads * size]."""
        if len(self._groups) == 1:
            return self._groups[0].attend(query, stored, window, scale)
        parts = zip(self._groups, query.split(self._rows), strict=True)
        return torch.cat([group.attend(rows, stored, window, scale) for group, rows in parts])
