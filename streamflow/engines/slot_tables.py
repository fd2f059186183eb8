"""The arrays of a resident batch. Each has a row for each slot, on the host or on the device."""

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from .decoding import DecodeRule, Decoding, Turns
from .device.later import value_of
from .sampling import SETTINGS, SamplingRows, settings_table

_FIRST_CAPACITY = 8
_MIN_PENALISED = 64

Integers = NDArray[np.int64]


class Selection(NamedTuple):
    """Some slots, with what is constant for them. It lasts for as long as a batch is unchanged."""

    indices: Integers
    on_device: Tensor
    constants: dict[str, NDArray[np.float64]]
    settings: list[NDArray[np.void]]
    """For each sampler."""
    penalises: NDArray[np.bool_] | None
    """None if none of them does."""


class SlotTables:
    """Owns the state that a step reads and advances. The tables grow as slots are needed.

    What a step makes stays on the device, so the next can be queued before the host has seen it.
    """

    def __init__(self, rule: DecodeRule, example: Decoding) -> None:
        self._stream = rule.engine.runner.stream
        self._period = rule.penalty_period
        self._constant_names = list(example.constants)
        self._free: list[int] = []

        self.turns = np.zeros(0, np.int64)
        """How many turns have been launched."""
        self.fed_counts = np.zeros(0, np.int64)
        self._constants = np.zeros((0, len(example.constants)))
        self._settings = np.zeros((0, len(example.samplers)), SETTINGS)
        self._given_penalised = np.zeros(0, np.int64)
        """How many ids were penalised before the first turn."""

        self._feedback = {name: rows[:0] for name, rows in self._feedback_of(example).items()}
        # [slots, period, width]: the ids that a turn penalises, padded with -1.
        self._penalised = torch.zeros(
            0, self._period, _MIN_PENALISED, dtype=torch.int64, device=self._stream.device
        )

    def add(self, state: Decoding, tokens: list[int]) -> int:
        """Fills a free slot, and returns its index."""
        if not self._free:
            self._grow()
        index = self._free[-1]
        self.turns[index] = len(tokens)
        self.fed_counts[index] = state.fed_count
        self._constants[index] = [state.constants[name] for name in self._constant_names]
        self._settings[index] = settings_table(state.samplers)
        for name, rows in self._feedback_of(state).items():
            self._feedback[name][index : index + 1] = rows
        # A slot with no penalty keeps the ids that an earlier request left, to no effect.
        if state.samplers[0].repetition_penalty != 1:
            self._add_penalised(index, list(map(value_of, state.samplers[0].penalised)), tokens)
        return self._free.pop()

    def remove(self, index: int) -> None:
        self._free.append(index)

    def select(self, slots: list[int]) -> Selection:
        indices = np.array(slots)
        (on_device,) = self._stream.upload([torch.from_numpy(indices)])
        constants = dict(zip(self._constant_names, self._constants[indices].T, strict=True))
        settings = list(self._settings[indices].T)
        penalises = settings[0]["penalty"] != 1
        return Selection(
            indices, on_device, constants, settings, penalises if penalises.any() else None
        )

    def feedback(self, chosen: Selection) -> dict[str, Tensor]:
        tables = self._feedback
        return {name: tables[name].index_select(0, chosen.on_device) for name in tables}

    def sampling(self, chosen: Selection) -> tuple[list[SamplingRows], Tensor | None]:
        """Returns each sampler's settings, and where `advance` is to put the new penalised ids."""
        sampling = [SamplingRows(settings) for settings in chosen.settings]
        if chosen.penalises is None:
            return sampling, None

        earlier, phases = np.divmod(self.turns[chosen.indices], self._period)
        counts = np.where(chosen.penalises, self._given_penalised[chosen.indices] + earlier, 0)
        width = max(int(counts.max()), 1)
        self._widen(width + 1)
        places = np.stack((chosen.indices * self._period + phases, counts))
        (on_device,) = self._stream.upload([torch.from_numpy(places)])
        ids = self._penalised.flatten(0, 1)[:, :width].index_select(0, on_device[0])

        settings = chosen.settings[0].copy()
        settings["penalty"][counts == 0] = 1
        sampling[0] = SamplingRows(settings, ids)
        return sampling, on_device

    def advance(
        self,
        chosen: Selection,
        turns: Turns,
        ids: Tensor,
        feedback: dict[str, Tensor],
        penalised_places: Tensor | None,
    ) -> None:
        """Stores what a step has made."""
        for name, table in self._feedback.items():
            table.index_copy_(0, chosen.on_device, feedback[name])
        if penalised_places is not None:
            self._penalised.flatten(0, 1).index_put_(penalised_places.unbind(), ids)
        self.turns[chosen.indices] = turns.index + 1
        self.fed_counts[chosen.indices] = turns.fed_count

    def _feedback_of(self, state: Decoding) -> dict[str, Tensor]:
        """Its rows on the device. They are tensors, or lists of one id."""
        rows = {}
        for name, values in state.rows.items():
            if not isinstance(values, Tensor):
                (values,) = self._stream.upload([torch.tensor([value_of(values[0])])])
            rows[name] = values
        return rows

    def _add_penalised(self, index: int, given: list[int], tokens: list[int]) -> None:
        self._given_penalised[index] = len(given)
        self._widen(len(given) + len(tokens))
        ids = np.full(self._penalised.shape[1:], -1)
        ids[:, 0] = 0
        for phase, row in enumerate(ids):
            own = given + tokens[phase :: self._period]
            row[: len(own)] = own
        self._penalised[index] = self._stream.upload([torch.from_numpy(ids)])[0]

    def _widen(self, width: int) -> None:
        present = self._penalised.shape[2]
        if width > present:
            self._penalised = F.pad(self._penalised, (0, max(width - present, present)), value=-1)

    def _grow(self) -> None:
        present = len(self.turns)
        added = max(present, _FIRST_CAPACITY)

        def on_host(table: NDArray[Any]) -> NDArray[Any]:
            return np.concatenate((table, np.zeros((added, *table.shape[1:]), table.dtype)))

        def on_device(table: Tensor) -> Tensor:
            return torch.cat((table, table.new_zeros(added, *table.shape[1:])))

        # The device's come first, since they may run out of memory.
        feedback = {name: on_device(table) for name, table in self._feedback.items()}
        self._penalised = on_device(self._penalised)
        self._feedback = feedback
        self.turns = on_host(self.turns)
        self.fed_counts = on_host(self.fed_counts)
        self._constants = on_host(self._constants)
        self._settings = on_host(self._settings)
        self._given_penalised = on_host(self._given_penalised)
        self._free += reversed(range(present, present + added))
