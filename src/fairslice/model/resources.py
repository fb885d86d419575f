"""What a node has and what a run takes of it."""

from __future__ import annotations

from dataclasses import dataclass

MILLI = 1000


# Never mutated, but not frozen: that would triple the cost of the scheduler's commonest step.
@dataclass(slots=True, unsafe_hash=True)
class Resources:
    gpus: int = 0
    millicpus: int = 0
    memory_mib: int = 0

    def __add__(self, other: Resources) -> Resources:
        return Resources(
            self.gpus + other.gpus,
            self.millicpus + other.millicpus,
            self.memory_mib + other.memory_mib,
        )

    def __sub__(self, other: Resources) -> Resources:
        return Resources(
            self.gpus - other.gpus,
            self.millicpus - other.millicpus,
            self.memory_mib - other.memory_mib,
        )

    def __mul__(self, count: int) -> Resources:
        return Resources(self.gpus * count, self.millicpus * count, self.memory_mib * count)

    def times(self, need: Resources) -> int:
        """How many of `need` fit in it."""
        pairs = (
            (self.gpus, need.gpus),
            (self.millicpus, need.millicpus),
            (self.memory_mib, need.memory_mib),
        )
        return max(0, min(have // each for have, each in pairs if each))

    def up_to(self, limit: Resources) -> Resources:
        return self - self.beyond(limit)

    def covers(self, need: Resources) -> bool:
        return (
            self.gpus >= need.gpus
            and self.millicpus >= need.millicpus
            and self.memory_mib >= need.memory_mib
        )

    def beyond(self, other: Resources) -> Resources:
        """What is left after taking `other` away, and never less than nothing."""
        left = self - other
        return Resources(max(0, left.gpus), max(0, left.millicpus), max(0, left.memory_mib))

    def portion(self, gpus: int) -> Resources:
        """The CPUs and memory that come with this many of a node's GPUs."""
        if gpus == self.gpus > 0:
            return self
        whole = self.gpus or 1
        return Resources(gpus, self.millicpus * gpus // whole, self.memory_mib * gpus // whole)

    def charge_on(self, node: Resources) -> int:
        """The dominant resource, in thousandths of one of the node's GPUs."""
        whole_node = node.gpus * MILLI
        return max(
            self.gpus * MILLI,
            whole_node * self.millicpus // node.millicpus if node.millicpus else 0,
            whole_node * self.memory_mib // node.memory_mib if node.memory_mib else 0,
        )


NOTHING = Resources()
