"""The `scheduling` and `statements` sections of the lab file."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, Self

from fairslice.model.units import DAY, HOUR, MINUTE, SECOND, Millis


@dataclass(frozen=True, slots=True)
class Settings:
    window: Millis = 7 * DAY
    half_life: Millis | None = 7 * DAY // 2
    lookahead: Millis = 12 * HOUR
    slice: Millis = 4 * HOUR
    default_min_runtime: Millis = HOUR
    max_min_runtime: Millis = 8 * HOUR
    max_runtime: Millis = 7 * DAY
    """The longest protection of a job that cannot resume."""
    default_resumable: bool = False
    grace: Millis = 5 * MINUTE
    max_grace: Millis = 15 * MINUTE

    express_max_gpus: int = 2
    express_max_min_runtime: Millis = 15 * MINUTE
    express_gpus_per_person: int = 4
    express_window: Millis = DAY
    express_share: float = 50
    """Percent of a budget's share that may go through the express lane."""
    express_reserve: dict[str, int] = field(default_factory=dict, hash=False)
    """The GPUs that each pool keeps for express and unfunded work."""

    pool_weights: dict[str, float] = field(default_factory=dict, hash=False)
    """What an hour on one GPU of each pool counts for in the ranking. The default is 1."""
    gpu_memory: dict[str, int] = field(default_factory=dict, hash=False)
    """Of one GPU of each pool, in MiB, where the pool's name does not tell."""

    idle_after: Millis | None = 30 * MINUTE
    idle_limit: Millis | None = 2 * HOUR

    start_deadline: Millis = 10 * MINUTE
    stop_deadline: Millis = 2 * MINUTE
    silence_limit: Millis = 5 * MINUTE

    plan_step: Millis = 30 * MINUTE
    plan_horizon: Millis = DAY
    max_block_runtime: Millis = DAY
    shortfall_penalty: float = 7.5
    """What a service's unmet GPU costs, in units of what a block's is worth."""

    time_zone: str = "UTC"
    """The lab's months begin at midnight there."""
    currency: str = ""
    prices: dict[str, str] = field(default_factory=dict, hash=False)
    """Of one funded GPU-hour in each pool, as exact decimals."""

    @property
    def plan_steps(self) -> int:
        return max(2, min(1000, -(-self.plan_horizon // self.plan_step)))

    @property
    def replica_protection(self) -> Millis:
        """A little over one step of the plan, since it is renewed at each."""
        return self.plan_step + self.plan_step // 10

    @property
    def longest_grace(self) -> Millis:
        return max(self.max_grace, self.grace)

    @property
    def oversize_window(self) -> Millis:
        """Four weeks by default: long enough to repay the longest protection."""
        return 4 * self.window

    @property
    def longest_repayment(self) -> Millis:
        """So that an oversized run counts for nothing once its longer window has passed."""
        return self.oversize_window - self.window

    @property
    def short_wait(self) -> Millis:
        """A wait too short to matter beside a slice: 5 minutes by default."""
        return min(self.slice // 48, 5 * MINUTE)

    def suits_express(self, gpus: int, protection: Millis) -> bool:
        return gpus <= self.express_max_gpus and 0 < protection <= self.express_max_min_runtime

    def in_seconds(self) -> dict[str, Any]:
        return {
            name: value / SECOND if value and name in DURATION_SETTINGS else value
            for name, value in asdict(self).items()
        }

    @classmethod
    def from_seconds(cls, values: Mapping[str, Any]) -> Self:
        """Settings that only a newer version knows are left out."""
        known: dict[str, Any] = {
            name: round(value * SECOND) if value and name in DURATION_SETTINGS else value
            for name, value in values.items()
            if name in cls.__slots__
        }
        return cls(**known)


STATEMENT_SETTINGS = ("time_zone", "currency", "prices")
SCHEDULING_SETTINGS = tuple(name for name in Settings.__slots__ if name not in STATEMENT_SETTINGS)
DURATION_SETTINGS = frozenset(SCHEDULING_SETTINGS) - {
    "default_resumable",
    "express_max_gpus",
    "express_gpus_per_person",
    "express_share",
    "express_reserve",
    "pool_weights",
    "gpu_memory",
    "shortfall_penalty",
}
