"""One epoch's rows, in the sampler's order. What was taken and not served can be put back."""

from collections import deque
from collections.abc import Iterator
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.utils import data

from autotune.runtime import distributed

# These draw their whole order with the first row, so taking it all at once changes nothing.
_AT_ONCE = (
    data.SubsetRandomSampler,
    data.WeightedRandomSampler,
    data.DistributedSampler,
    distributed.Shard,
)
_END = object()


class Order:
    """Takes one epoch's batches of rows from a loader's sampler, with the same random draws."""

    def __init__(self, loader: data.DataLoader[Any]) -> None:
        self._sampler: Any = (
            loader.sampler if loader.batch_sampler is None else loader.batch_sampler
        )
        self._batches = iter(self._sampler)
        self.taken: deque[Any] = deque()  # and not yet served
        self._returned: deque[Any] = deque()
        self._rest: Tensor | None = None  # the rows, if they were drawn all at once
        self._position = 0
        self._has_begun = False
        self.has_served = False
        self._has_run_out = False
        # The script's workers ask the sampler this many batches early, and so must we.
        self._ahead = loader.num_workers * (loader.prefetch_factor or 0)

    def __iter__(self) -> Iterator[Any]:
        """Yield batches of rows. Call `served` for each one, in turn."""
        while (rows := self._returned.popleft() if self._returned else self._next()) is not _END:
            self.taken.append(rows)
            yield rows

    def _next(self) -> Any:
        """Return the sampler's next batch of rows, or `_END`."""
        self._has_begun = True
        if self._rest is None:
            rows = next(self._batches, _END)
            return self.finish() if rows is _END else rows
        rows = self._whole_batches()[: self._sampler.batch_size]
        if not len(rows):
            return self.finish()
        self.skip(self.batch_size)
        return rows.tolist()

    def served(self) -> None:
        """Mark the oldest batch that was taken as delivered to the loop."""
        self.has_served = True
        self.taken.popleft()
        self._draw_ahead()

    def _draw_ahead(self) -> None:
        while len(self.taken) + len(self._returned) < self._ahead:
            if (rows := self._next()) is _END:
                return
            self._returned.append(rows)

    def put_back(self) -> None:
        """Put back the batches that were taken and not served, so that they come next."""
        self._returned.extendleft(reversed(self.taken))
        self.taken.clear()

    def begin(self) -> None:
        """Draw the order now, as a DataLoader with workers does."""
        self._draw_ahead()

    def block(self, rows: int) -> tuple[Tensor, int] | None:
        """Return the remaining rows and the batch size, or None if the sampler does not allow it.

        `rows` is the dataset's length. Call `skip` for each batch that is served.
        """
        if not self._has_begun and type(self._sampler) is data.BatchSampler:
            self._rest = self._draw(self._sampler.sampler, rows)
            self._has_begun = self._rest is not None
        if self._has_begun and (self._rest is None or self._returned) and self._can_take_the_rest():
            self._take_the_rest()
        if self._rest is None or self._returned:
            return None
        return self._whole_batches(), self._sampler.batch_size

    def _can_take_the_rest(self) -> bool:
        """Return whether asking for all the rest of a begun epoch draws nothing that others see."""
        if type(self._sampler) is not data.BatchSampler or self.taken:
            return False
        sampler = self._sampler.sampler
        has_own_draws = type(sampler) is data.RandomSampler and sampler.generator is None
        is_even = all(len(rows) == self.batch_size for rows in self._returned)
        return is_even and (has_own_draws or type(sampler) is data.SequentialSampler)

    def _take_the_rest(self) -> None:
        """Join the batches that were put back and all that remain into one tensor of rows."""
        batches = [*self._returned, *(self._batches if self._rest is None else ())]
        rows = torch.tensor(list(chain.from_iterable(batches)), dtype=torch.int64, device="cpu")
        self._rest = rows if self._rest is None else torch.cat((rows, self._rest[self._position :]))
        self._position = 0
        self._returned.clear()

    def skip(self, size: int) -> None:
        """Move past one batch of the rows that were drawn at once."""
        self._position += size
        if self._rest is not None and self._position > self._rest.numel():
            self._run_out()  # a short last batch is made by reading to the sampler's end

    @property
    def batch_size(self) -> int:
        return int(self._sampler.batch_size)

    def _whole_batches(self) -> Tensor:
        """Return the remaining rows, less a short last batch under `drop_last`."""
        assert self._rest is not None
        rest = self._rest[self._position :]
        short = len(rest) % self._sampler.batch_size if self._sampler.drop_last else 0
        return rest[: len(rest) - short]

    def _draw(self, sampler: Any, rows: int) -> Tensor | None:
        """Return a whole epoch's rows as the sampler would draw them, or None if we cannot."""
        kind = type(sampler)
        if kind is data.SequentialSampler and len(sampler) == rows:
            return torch.arange(rows, device="cpu")
        if kind is data.RandomSampler:
            if sampler.replacement or not len(sampler) == len(sampler.data_source) == rows:
                return None
            generator = sampler.generator or torch.Generator().manual_seed(
                int(torch.empty((), dtype=torch.int64).random_())
            )
            return torch.randperm(rows, generator=generator)
        has_numbers = all(hasattr(key, "__index__") for key in getattr(sampler, "indices", [0])[:1])
        if kind in _AT_ONCE and has_numbers:
            return torch.tensor(list(sampler), dtype=torch.int64)
        return None

    def _run_out(self) -> None:
        """Draw the one more order that RandomSampler draws as it runs out."""
        sampler = self._sampler.sampler
        if not self._has_run_out and type(sampler) is data.RandomSampler and sampler.generator:
            torch.randperm(len(sampler), generator=sampler.generator)
        self._has_run_out = True

    def finish(self) -> object:
        """End the epoch as the sampler would, and return the end marker."""
        if self._rest is not None:
            self._run_out()
        self._rest = None
        self._batches = iter(())
        return _END
