"""The engine for steps that read and write a paged KV cache."""

import time
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..errors import RequestError, StreamflowError
from ..kernels import attention
from ..kernels.sampling import NO_TOKEN
from .base import UNFINISHED, Engine, Job
from .device.cuda_graphs import GraphRunner, Outputs, Step, batch_buckets
from .device.later import Later, value_of
from .device.staging import Staging
from .kv.cache import KVCache, KVContext
from .prefill import PrefillBudget
from .sampling import Sampling
from .scheduler import ExtendJob, Scheduler
from .token_step import BatchLayout, BatchMetadata, Size, TokenStep, stage_batch

_GREEDY = Sampling()
# More padding than these leave, or a graph for a larger step, would cost the device more than it
# saves the host.
_PROMPT_ROWS = (32, 64, 128, *range(256, 2049, 256))


class Extended(NamedTuple):
    context: KVContext
    outputs: dict[str, Tensor]
    sampled: Later[list[int]]
    """The ids in the output named `token`. A loop that passes them on unread overlaps its steps."""

    @property
    def token(self) -> int:
        """The one sampled id. On a GPU this stops the worker until the step is done."""
        (token,) = self.sampled.value
        return token

    @property
    def tokens(self) -> list[int]:
        """The same, for a step that samples several."""
        return self.sampled.value


class AutoregressiveEngine(Engine[ExtendJob]):
    """Continuous batching with chunked prefill, prefix reuse and preemption.

    `forward(step, **inputs)` returns a dict of tensors with one row for each request, except that
    those named in `row_outputs` have one for each input row.
    """

    def __init__(
        self,
        forward: Callable[..., Mapping[str, Tensor]],
        cache: KVCache,
        *,
        max_batch: int = 32,
        prefill_tokens: int = 256,
        row_outputs: Collection[str] = (),
        runner: GraphRunner | None = None,
    ) -> None:
        super().__init__(forward, runner or GraphRunner.on(cache.device))
        self.cache = cache
        cache.store.tp_group = self.runner.tp_group
        self._backends_by_name: dict[str, list[attention.Backend]] = {}
        self._scheduler = Scheduler(cache, max_batch, PrefillBudget(prefill_tokens))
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

        rows: lists or tensors of equal length, such as ids, embeddings and positions. A tensor may
            be left out: it is zeros if another job in the batch has it, and otherwise `forward`
            does not get it. An id may be a `Later` from `Extended.sampled`, here and in `keys`.
        once: a number or tensor for the request as a whole. All jobs of an engine use the same
            names.
        keys: a number, string or bytes for each row that determines all its inputs. It lets
            requests share pages; shared rows are not computed, so row outputs leave them out.
        causal: if false, the rows see each other, and are never split between steps.
        keep: if false, the rows are dropped afterwards. The result is then `context` again, in this
            engine's pages.
        cross: the context for `step.cross_attend`.
        """
        lengths = set(map(len, rows.values() if keys is None else (*rows.values(), keys)))
        if len(lengths) != 1 or 0 in lengths:
            raise ValueError(
                "Row inputs and keys must have one length, above zero; "
                f"they have {sorted(lengths)}."
            )
        cache = self.cache
        count = lengths.pop()
        start = context.length if context else 0
        crossed = cross.length if cross else 0
        if (
            start + count + crossed + -crossed % cache.page_size
            > cache.page_count * cache.page_size
        ):
            raise RequestError(
                f"The request needs {start + count + crossed} tokens of KV cache, and the whole "
                "cache has "
                f"{cache.page_count * cache.page_size}."
            )
        sequence = cache.claim(context, in_place=keep)
        sequence.claimed = start + count
        # These rows' entries depend on more than the keys before them, or are not wanted again.
        keys = keys if causal and keep and cross is None else None
        keys = list(map(value_of, keys)) if keys is not None and count > 1 else keys
        read = cache.claim(cross, in_place=True) if cross else None
        samplers = [sampling] if isinstance(sampling, Sampling) else sampling
        return ExtendJob(
            self,
            sequence,
            start,
            count,
            rows,
            once or {},
            keys,
            causal,
            keep,
            read,
            crossed,
            samplers,
        )

    def held(self) -> dict[str, int]:
        self.cache.collect()
        return super().held() | {"pages": self.cache.table.held}

    @property
    def graph_sizes(self) -> int:
        """How many sizes of step it captures, at most."""
        return len(batch_buckets(self._scheduler.max_batch)) + len(self._prompt_rows())

    def grow_cache(self, factor: float) -> None:
        assert not self.runner.has_graphs, "graphs hold the cache's address"
        with self.runner.stream.visit():
            self.cache.grow(factor)

    def _choose(self, candidates: list[ExtendJob], most: int, seconds: float) -> list[ExtendJob]:
        kernels = self.runner.paths.kernels
        self.cache.zeroes_pages = kernels.attention == "torch" or kernels.compare is not None
        batch = self._scheduler.choose(candidates, most, seconds)
        return sorted(
            batch,
            key=lambda job: attention.shape_class(
                job.next_rows, job.sequence.length + job.next_rows
            ),
        )

    def _shrink(self, job: ExtendJob) -> bool:
        divisible = job.causal and job.next_rows > 1
        job.next_rows //= 1 + divisible
        return divisible

    def _run(self, batch: list[ExtendJob]) -> list[Any]:
        def launch(size: Size | None) -> Outputs:
            staging = Staging(self.runner.stream)
            return self._launch(stage_batch(batch, size, self.cache, staging), staging)

        started = time.monotonic()
        outputs = self._run_best_size(self._sizes(batch, self._backends()[0]) or [None], launch)
        # Where a step returns once it is queued, only the rows are limited.
        if not self.runner.stream.asynchronous:
            cost = sum(job.next_rows * job.as_prompt.row_cost for job in batch if job.count > 1)
            self._scheduler.prefill.note_step(
                0 if self.runner.warming_up else cost, time.monotonic() - started
            )
        shares = self._share_out(batch, outputs)
        sampled = self._send_to_host(outputs.get("token"), len(batch))
        return [self._commit(*each) for each in zip(batch, shares, sampled, strict=True)]

    def _prepare(self, metadata: BatchMetadata, staging: Staging) -> Step:
        layout = BatchLayout(metadata, self.cache, self._backends(), staging)
        return Step(
            lambda: self.forward(TokenStep(layout), **layout.arguments()),
            layout.variant,
            layout.before_replay,
        )

    def _backends(self) -> list[attention.Backend]:
        if (name := self.runner.paths.kernels.attention) not in self._backends_by_name:
            self._backends_by_name[name] = [
                attention.backend(name, self.cache.device) for _ in ("own", "cross")
            ]
        return self._backends_by_name[name]

    def _sizes(self, batch: list[ExtendJob], backend: attention.Backend) -> list[Size]:
        """Those of the graphs that can take the batch, smallest first."""
        if not self.runner.captures:
            return []
        most = self._scheduler.max_batch
        rows = sum(job.next_rows for job in batch)
        if rows == len(batch):
            return [Size(count, count) for count in batch_buckets(most) if count >= rows]
        if not backend.captures_prompts:
            return []
        # Every request has at least a row, and there is always a blank one to take those that are
        # left over.
        return [
            Size(most + 1, most + 1 + count)
            for count in self._prompt_rows()
            if count >= rows - len(batch)
        ]

    def _prompt_rows(self) -> list[int]:
        return sorted({min(count, self._scheduler.prefill.tokens) for count in _PROMPT_ROWS})

    def _share_out(self, batch: list[ExtendJob], outputs: Outputs) -> list[dict[str, Tensor]]:
        counts = [job.next_rows for job in batch]
        parts = {
            name: out[: sum(counts)].split(counts) if name in self._row_outputs else out.unbind()
            for name, out in outputs.items()
        }
        shares = [
            {name: part[index] for name, part in parts.items()} for index in range(len(batch))
        ]
        for job, share in zip(batch, shares, strict=True):
            if job.row_outputs and job.done + job.next_rows == job.count:
                share |= {
                    name: torch.cat([c[name] for c in (*job.row_outputs, share)])
                    for name in self._row_outputs
                }
        return shares

    def _send_to_host(self, tokens: Tensor | None, requests: int) -> list[Later[list[int]]]:
        if tokens is None:
            return [Later(list)] * requests
        tokens = tokens.reshape(len(tokens), -1)
        rows = self.fetch(tokens).map(Tensor.tolist)
        # The next step may read these before anyone has seen NO_TOKEN, and a bad index would take
        # down the device.
        valid = tokens.flatten().clamp(min=0) if not rows.ready else None

        def checked(index: int) -> list[int]:
            if NO_TOKEN in (ids := rows.value[index]):
                raise StreamflowError("The model's logits are not finite.")
            return ids

        return [
            Later(partial(checked, index), rows._event, valid, index * tokens.shape[1])
            for index in range(requests)
        ]

    def _commit(self, job: ExtendJob, outputs: dict[str, Tensor], sampled: Later[list[int]]) -> Any:
        done = job.done
        rows = job.next_rows
        self.cache.commit(
            job.sequence,
            rows,
            None if job.keys is None else job.keys[done : done + rows],
            job.pending_stop,
        )
        if done + rows < job.count:
            job.row_outputs.append({name: outputs[name] for name in self._row_outputs})
            return UNFINISHED
        if not job.keep:
            self.cache.shorten(job.sequence, job.start)
        return Extended(KVContext(job.sequence, job.sequence.length), outputs, sampled)
