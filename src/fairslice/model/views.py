"""What the API returns and the client hands to programs, except for jobs (see job_views).

Times are RFC 3339, in UTC.
"""

from dataclasses import dataclass, field
from typing import Any, Generic, Literal, TypeVar

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class BudgetView:
    """Time is counted over the window and does not fade. Shares are in percent."""

    path: str
    share: float
    share_of_pool: float
    max_gpus: int | None
    managers: list[str]
    members: list[str]
    shared_priority: bool
    gpus_held: int
    jobs_waiting: int
    used_gpu_seconds: float
    unfunded_gpu_seconds: float
    balance_gpu_seconds: float
    pool_shares: dict[str, float]
    max_min_runtime_seconds: float
    granted_gpu_seconds: float
    """What is left of its active grants."""
    max_runtime_seconds: float | None = None
    default_resumable: bool = False
    """Both as they hold for its jobs, whether set on it, above it or for the lab."""


@dataclass(frozen=True, slots=True)
class NodeView:
    """`drained_at` is when a draining node will be empty at the latest."""

    name: str
    state: str
    gpus: int
    pool: str
    gpus_held: int
    gpus_foreign: int
    cpus: float
    memory_mib: int
    jobs: list[int]
    drained_at: str | None
    drain_reason: str | None
    isolation: str
    drain_at: str | None
    repair: str | None
    """The state of its repair, while it has one."""


@dataclass(frozen=True, slots=True)
class PersonView:
    """`budgets` are those that the person may charge jobs to."""

    name: str
    unix_user: str
    admin: bool
    budgets: list[str]
    manages: list[str]
    oidc_name: str | None
    disabled: bool


@dataclass(frozen=True, slots=True)
class TokenView:
    """The server keeps only a hash, so the token cannot be shown again."""

    token: str
    person: str
    unix_user: str
    admin: bool
    id: str
    expires: str | None
    warnings: list[str] = field(default_factory=list)


@dataclass(frozen=True, slots=True)
class TokenInfo:
    """`state` is valid, expired or revoked."""

    id: str
    person: str
    state: str
    created: str
    expires: str | None


@dataclass(frozen=True, slots=True)
class Page(Generic[T]):
    """Pass `next_cursor` as `cursor` for the page after this one."""

    items: list[T]
    next_cursor: int | None


@dataclass(frozen=True, slots=True)
class BudgetSpec:
    """A budget as it is declared. `was` names the budget that it continues, to rename or move."""

    path: str
    share: float
    pool_shares: dict[str, float] = field(default_factory=dict)
    max_gpus: int | None = None
    max_min_runtime_seconds: float | None = None
    managers: list[str] = field(default_factory=list)
    members: list[str] = field(default_factory=list)
    shared_priority: bool = False
    was: str | None = None
    max_runtime_seconds: float | None = None
    default_resumable: bool | None = None


@dataclass(frozen=True, slots=True)
class LabView:
    """The budgets below `under`, or all. Give `version` back with an edit of them."""

    version: int
    under: str | None
    budgets: list[BudgetSpec]
    settings: dict[str, Any]
    targets: dict[str, Any] | None = None
    """The lab file's section, in a view of all budgets."""


@dataclass(frozen=True, slots=True)
class EditView:
    """`effects` say what happens to jobs and grants."""

    applied: bool
    version: int
    differences: list[str]
    effects: list[str]


@dataclass(frozen=True, slots=True)
class ChangeView:
    id: int
    at: str
    author: str
    reason: str
    subject: str
    lines: list[str]


@dataclass(frozen=True, slots=True)
class GrantView:
    """`state` is active, spent, expired or revoked. `boost` is in points of the parent."""

    id: int
    budget: str
    pool: str
    gpu_hours: float
    spent_gpu_hours: float
    reachable_gpu_hours: float
    """Less than `gpu_hours` if the siblings do not have that much before the date."""
    boost: float
    state: str
    made: str
    expires: str
    ended: str | None
    author: str
    reason: str


@dataclass(frozen=True, slots=True)
class GrantPreview:
    """What a grant would do. `losses` has the GPU-hours that each sibling would give up."""

    budget: str
    pool: str
    gpu_hours: float
    reachable_gpu_hours: float
    losses: dict[str, float]


@dataclass(frozen=True, slots=True)
class RequestView:
    """`state` is open, approved, declined or withdrawn. Admins decide if `deciders` is empty."""

    id: int
    budget: str
    pool: str
    gpu_hours: float
    before: str
    state: str
    made: str
    author: str
    reason: str
    deciders: list[str]
    decided_by: str | None
    answer: str
    grant_id: int | None


@dataclass(frozen=True, slots=True)
class UsageView:
    """GPU-hours. The fields that were not asked for as groups are None."""

    period: str | None
    pool: str | None
    budget: str | None
    person: str | None
    owed: float
    received: float
    funded: float
    unfunded: float
    idle: float
    lost_to_restarts: float
    since: str | None = None
    until: str | None = None
    """What the row covers."""
    partial: bool = False
    """It covers less than its whole period."""


@dataclass(frozen=True, slots=True)
class MonthView:
    month: str
    closed: bool


@dataclass(frozen=True, slots=True)
class StatementLine:
    """GPU-hours as in a UsageView. Money is an exact decimal, or None where there is no price.

    A label is None where the line sums over it. The budget '' stands for jobs that had none.
    """

    owed: float
    received: float
    funded: float
    unfunded: float
    idle: float
    lost_to_restarts: float
    cost: str | None
    price: str | None = None
    budget: str | None = None
    person: str | None = None
    pool: str | None = None
    corrects: str | None = None
    """A closed month, of which this was reported late."""


@dataclass(frozen=True, slots=True)
class StatementView:
    """Each of `people`, `pools` and `lines` adds up to `total`."""

    month: str
    since: str
    until: str
    time_zone: str
    closed: bool
    currency: str
    total: StatementLine
    budgets: list[StatementLine]
    """Each comes before its children, and includes them."""
    people: list[StatementLine]
    pools: list[StatementLine]
    lines: list[StatementLine]
    """One for each budget, person and pool."""


@dataclass(frozen=True, slots=True)
class TeamOptIn:
    """The waits are means over its funded `jobs`, and None unless it was replayed."""

    budget: str
    received: float
    cannot_resume: float
    """GPU-hours, of those received."""
    jobs: int
    state: Literal["pending", "clear", "unclear", "all_resume", "too_little_history"]
    """`clear` if its wait changes by more than it differs between replays."""
    wait_seconds: float | None = None
    wait_if_resumable_seconds: float | None = None
    wait_if_all_resumable_seconds: float | None = None
    """If the jobs of every team could resume."""


@dataclass(frozen=True, slots=True)
class OptInView:
    """It is empty until the history has been read, and `ready` once no team is pending."""

    ready: bool = False
    since: str | None = None
    until: str | None = None
    min_jobs: int = 0
    min_history_seconds: float = 0
    """With less than either of these, a team is not replayed."""
    teams: list[TeamOptIn] = field(default_factory=list)


@dataclass(frozen=True, slots=True)
class EventView:
    id: int
    at: str
    kind: str
    text: str
    person: str | None
    budget: str | None
    job_id: int | None


@dataclass(frozen=True, slots=True)
class RepairView:
    id: int
    node: str
    problem: str
    state: str
    opened: str
    closed: str | None
    needed_person: bool
    detail: str


@dataclass(frozen=True, slots=True)
class RepairCounts:
    done_alone: int
    needed_person: int
    under_way: int


@dataclass(frozen=True, slots=True)
class StrangerView:
    """A process on a GPU that belongs to no run. `job_id` is the job that has that GPU."""

    node: str
    gpu: str
    pid: int
    user: str | None
    program: str | None
    memory_mib: int | None
    job_id: int | None


@dataclass(frozen=True, slots=True)
class BackupView:
    """The file is on the server's machine."""

    path: str
    bytes: int


@dataclass(frozen=True, slots=True)
class ShadowStep:
    """`action` is start or stop. A stop makes room for the job `for_job`, or for a drain."""

    action: str
    job_id: int
    name: str
    owner: str
    budget: str | None
    nodes: dict[str, int]
    for_job: int | None


@dataclass(frozen=True, slots=True)
class ShadowView:
    """What fairslice would do this moment, if it governed."""

    running: int
    waiting: int
    steps: list[ShadowStep]


Fate = Literal["killed", "ran_since", "waits", "goes_on"]


@dataclass(frozen=True, slots=True)
class RestoredJob:
    id: int
    owner: str | None
    """None if it was submitted after the backup."""
    name: str | None
    fate: Fate


@dataclass(frozen=True, slots=True)
class RestoreView:
    """What reopening the server would do."""

    awaits_review: bool
    version: str = ""
    """It changes with the lists, and an agreement names it."""
    jobs: list[RestoredJob] = field(default_factory=list)
    services: list[str] = field(default_factory=list)
    people: list[str] = field(default_factory=list)
    """Those who are known and not disabled."""
    tokens: list[TokenInfo] = field(default_factory=list)


@dataclass(frozen=True, slots=True)
class ChannelView:
    """A way in which the server can tell people about their jobs."""

    name: str
    topics: list[str]
    """What the caller has chosen to hear through it."""
    problem: str | None = None
    """Why the last message to the caller has not gone out yet."""
