"""The engine for steps that read and write a paged KV cache."""

import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from ..errors import RequestError, StreamflowError
from ..kernels.attention import AttentionPlan, Span, shape_class, store_entries
from .base import UNFINISHED, Engine, Job
from .kv_cache import KVCache, KVContext
from .sampling import NO_TOKEN, Sampler, Sampling
from .scheduler import Extension, Scheduler

_GREEDY = Sampling()


class TokenStep:
    """What `forward` needs to treat the rows of several requests, laid end to end, as separate sequences."""

    positions: Tensor
    """[rows]: each row's index in its context. A model whose positions differ passes its own as a row input."""
    last_rows: Tensor
    """[requests]: the index of each request's last row."""

    def __init__(self, batch: Sequence[Extension], cache: KVCache) -> None:
        self._cache = cache
        spans: list[Span] = []
        slots: list[int] = []
        positions: list[int] = []
        for job in batch:
            start, stop = job.lineage.length, job.lineage.length + job.next_rows
            spans.append(Span(job.next_rows, stop, job.lineage.pages, job.causal))
            slots += cache.slots(job.lineage, start, stop)
            positions += range(start, stop)
        self._slots, self.positions = torch.tensor([slots, positions]).to(cache.device).unbind()
        self.last_rows = torch.tensor(list(itertools.accumulate(s.queries for s in spans))).to(cache.device) - 1
        self._own = AttentionPlan(spans, cache.page_size, cache.device)
        crossed = [Span(job.next_rows, job.cross_length, job.cross.pages, False) for job in batch if job.cross]
        self._cross = AttentionPlan(crossed, cache.page_size, cache.device)
        lengths, settings = [span.length for span in spans], zip(*(job.sampling for job in batch), strict=True)
        self._samplers = [Sampler(each, lengths, cache.device) for each in settings]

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
        return self._own.run(query, self._cache.layer_pages[layer], window, scale)

    def cross_attend(self, layer: int, query: Tensor, scale: float | None = None) -> Tensor:
        """Attend to the whole of each request's `cross` context."""
        return self._cross.run(query, self._cache.layer_pages[layer], None, scale)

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


class Extended(NamedTuple):
    context: KVContext
    outputs: dict[str, Tensor]

    @property
    def token(self) -> int:
        """The output named `token`, on the host."""
        (token,) = self.tokens
        return token

    @property
    def tokens(self) -> list[int]:
        """The same, for a step that samples several."""
        if NO_TOKEN in (tokens := self.outputs["token"].flatten().tolist()):
            raise StreamflowError("The model's logits are not finite.")
        return tokens


class AutoregressiveEngine(Engine[Extension]):
    """Continuous batching with chunked prefill, prefix reuse and preemption.

    `forward(step, **inputs)` returns a dict of tensors with one row for each request, except that those named in
    `row_outputs` have one for each input row.
    """

    def __init__(
        self,
        forward: Callable[..., Mapping[str, Tensor]],
        cache: KVCache,
        *,
        max_batch: int = 32,
        prefill_tokens: int = 256,
        row_outputs: Collection[str] = (),
    ) -> None:
        super().__init__(forward)
        self.cache = cache
        self._scheduler = Scheduler(cache, max_batch, prefill_tokens)
        self._row_outputs = row_outputs

    def extend(
        self,
        context: KVContext | None,
        rows: Mapping[str, Any],
        *,
        once: Mapping[str, Any] | None = None,
        keys: Sequence[Any] | None = None,
        causal: bool = True,
        keep: bool = True,
        cross: KVContext | None = None,
        sampling: Sampling | Sequence[Sampling] = _GREEDY,
    ) -> Job:
        """A job that appends rows to `context` (None is empty), and whose result is an `Extended`.

        rows: lists or tensors of equal length, such as ids, embeddings and positions. A tensor may be left
            out: it is zeros if another job in the batch has it, and otherwise `forward` does not get it.
        once: a number or tensor for the request as a whole. All jobs of an engine use the same names.
        keys: a number, string or bytes for each row that determines all its inputs. It lets requests share
            pages; shared rows are not computed, so row outputs leave them out.
        causal: if false, the rows see each other, and are never split between steps.
        keep: false says that the new context will be dropped, so its pages should not outlive it.
        cross: the context for `step.cross_attend`.
        """
        lengths = {len(values) for values in (*rows.values(), *([] if keys is None else [keys]))}
        if len(lengths) != 1 or 0 in lengths:
            raise ValueError(f"Row inputs and keys must have one length, above zero; they have {sorted(lengths)}.")
        cache, count, start = self.cache, lengths.pop(), context.length if context else 0
        crossed = cross.length if cross else 0
        if cache.pages_for(start + count) + cache.pages_for(crossed) > cache.page_count:
            raise RequestError(
                f"The request needs {start + count + crossed} tokens of KV cache, and the whole cache has "
                f"{cache.page_count * cache.page_size}."
            )
        lineage = cache.claim(context, in_place=keep)
        lineage.claimed = start + count
        # These rows' entries depend on more than the keys before them, or are not wanted again.
        keys = keys if causal and keep and cross is None else None
        read = cache.claim(cross, in_place=True) if cross else None
        samplers = [sampling] if isinstance(sampling, Sampling) else sampling
        return Extension(self, lineage, start, count, rows, once or {}, keys, causal, read, crossed, samplers)

    def held(self) -> dict[str, int]:
        self.cache.collect()
        return super().held() | {"pages": self.cache.table.held}

    def _choose(self) -> list[Extension]:
        batch = self._scheduler.choose(self.waiting)
        return sorted(batch, key=lambda job: shape_class(job.next_rows, job.lineage.length + job.next_rows))

    def _run(self, batch: list[Extension]) -> list[Any]:
        device = self.cache.device
        taken = [slice(job.done, job.done + job.next_rows) for job in batch]
        inputs = {}
        for name, example in {name: values for job in batch for name, values in job.rows.items()}.items():
            pieces = [
                job.rows[name][rows] if name in job.rows else example.new_zeros(job.next_rows, *example.shape[1:])
                for job, rows in zip(batch, taken, strict=True)
            ]
            inputs[name] = _concatenate(pieces, device)
        for name in batch[0].once:
            values = [job.once[name] for job in batch]
            inputs[name] = _concatenate([v[None] if isinstance(v, Tensor) else [v] for v in values], device)

        outputs = self.forward(TokenStep(batch, self.cache), **inputs)

        counts = [job.next_rows for job in batch]
        parts = {
            name: out.split(counts) if name in self._row_outputs else out.unbind() for name, out in outputs.items()
        }
        shares = [{name: part[index] for name, part in parts.items()} for index in range(len(batch))]
        return [self._commit(*each) for each in zip(batch, taken, shares, strict=True)]

    def _commit(self, job: Extension, rows: slice, outputs: dict[str, Tensor]) -> Any:
        self.cache.commit(job.lineage, job.next_rows, None if job.keys is None else job.keys[rows])
        job.row_outputs.append({name: outputs[name] for name in self._row_outputs})
        if job.done < job.count:
            return UNFINISHED
        outputs |= {name: torch.cat([chunk[name] for chunk in job.row_outputs]) for name in self._row_outputs}
        return Extended(KVContext(job.lineage, job.lineage.length), outputs)


def _concatenate(parts: list[Any], device: torch.device) -> Tensor:
    if any(isinstance(part, Tensor) for part in parts):
        return torch.cat([torch.as_tensor(part).to(device) for part in parts])
    return torch.tensor([value for part in parts for value in part]).to(device)
