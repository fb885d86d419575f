"""A pool: its hosts, queues and reservations, and which jobs it can hold."""

from collections import Counter, defaultdict
from dataclasses import replace

from fairslice.model.gpus import least_memory_mib
from fairslice.model.jobs import Job
from fairslice.model.requests import JobRequest
from fairslice.model.reservations import Reservation, ReservationKey
from fairslice.model.settings import Settings
from fairslice.model.units import Millis, counted, format_memory
from fairslice.scheduler.allocations import Allocation, Cap, Hosts, ShareNode
from fairslice.scheduler.queues import Queue
from fairslice.scheduler.ranking import ShareTree
from fairslice.scheduler.shapes import Shape, fewest_nodes, spread, why_it_cannot_fit

_MAX_CACHED_SHAPES = 4096
_MANY_NODES = 16


class Pool:
    def __init__(self, name: str, tree: ShareTree, settings: Settings) -> None:
        self.name = name
        self._settings = settings
        self._express_reserve = settings.express_reserve.get(name, 0)
        self.gpu_memory_mib = settings.gpu_memory.get(name) or least_memory_mib(name)
        self.hosts = Hosts()
        self.tree = tree
        self.root = tree.root
        self.ordinary_cap = Cap(None, 0) if self._express_reserve else None
        """On the funded runs that did not come through the express lane."""
        self.unfunded_root = ShareNode("")

        self.funded = Queue(self.root)
        self.express = Queue(self.root)
        """Those of the funded jobs that are small and short enough for the lane."""
        self.unfunded = Queue(self.unfunded_root)
        self.cpu_only = Queue(self.root)
        self.unfunded_cpu_only = Queue(self.unfunded_root)

        self.drains_and_plans: dict[ReservationKey, Reservation] = {}
        self.reserved: dict[int, Reservation] = {}
        self.nominations: dict[int, Allocation] = {}
        self.open_chains: list[Allocation] = []
        """Runs that have ended since the last pass, and that their owner's next job may follow."""
        self.express_gpus: Counter[str] = Counter()
        self.unprotected: dict[Allocation, None] = {}
        """Funded runs past their protection that have had no notice."""
        self.unprotected_by_size: dict[int, dict[ShareNode, int]] = defaultdict(dict)
        """For each number of GPUs, how many of those runs each share node has."""
        self.idle_runs: dict[Allocation, None] = {}
        """Unprotected runs that do not use their GPUs and have had no notice."""
        self.elastic: dict[Allocation, None] = {}
        """Runs of elastic jobs that have had no notice."""
        self.runs_to_end = 0
        """How many of its allocations cannot resume."""
        self.overruns: dict[Allocation, None] = {}
        """Runs that were backfilled on a forecast, and have outlasted it."""
        self._node_counts: dict[object, int | None] = {}
        self._sized_shapes: dict[tuple[int, int], tuple[JobRequest, Millis, Shape | None]] = {}

    @property
    def is_sliced(self) -> bool:
        return bool(self.hosts) and next(iter(self.hosts)).node.sliced

    @property
    def is_large(self) -> bool:
        """It has so many nodes that one is always about to come free."""
        return len(self.hosts.by_name) >= _MANY_NODES

    @property
    def idle_gpus(self) -> int:
        return sum(gpus * len(hosts) for gpus, hosts in self.hosts.by_idle_gpus.items())

    def queue_for(self, job: Job) -> Queue:
        if not job.request.gpus:
            return self.cpu_only if job.funded else self.unfunded_cpu_only
        return self.funded if job.funded else self.unfunded

    def dequeue(self, job_id: int) -> None:
        for queue in (
            self.funded,
            self.express,
            self.unfunded,
            self.cpu_only,
            self.unfunded_cpu_only,
        ):
            if job_id in queue.candidates:
                queue.remove(job_id)

    def person_of(self, owner: str, budget_id: int | None, funded: bool) -> ShareNode:
        if funded and budget_id is not None:
            return self.tree.person(budget_id, owner)
        return self.unfunded_root.person(owner)

    def caps_on(self, person: ShareNode, funded: bool, express: bool) -> tuple[Cap, ...]:
        if self.ordinary_cap and funded and not express:
            return (self.ordinary_cap, *person.caps)
        return person.caps

    def shape_of(self, job: Job) -> Shape | None:
        asked = job.request
        layout = (asked.only_nodes, asked.member_gpus, asked.node_count, asked.roles)
        request = (asked.gpus, asked.millicpus, asked.memory_mib, *layout)
        if request not in self._node_counts:
            if len(self._node_counts) >= _MAX_CACHED_SHAPES:
                self.forget_shapes()
            self._node_counts[request] = fewest_nodes(job, self.hosts)
        node_count = self._node_counts[request]
        return spread(job, node_count) if node_count else None

    def shape_at(self, job: Job, gpus: int) -> Shape | None:
        """Of an elastic job, or of any job at the size that it asks for."""
        request, protection, shape = self._sized_shapes.get((job.id, gpus), (None, 0, None))
        if request is not job.request or protection != job.protection:
            if len(self._sized_shapes) >= _MAX_CACHED_SHAPES:
                self._sized_shapes.clear()
            shape = self.shape_of(replace(job, request=job.request.at_size(gpus)))
            self._sized_shapes[job.id, gpus] = job.request, job.protection, shape
        return shape

    def obstacle(self, job: Job) -> str:
        """Why it could not run the job even if it were empty, or nothing."""
        gpus = job.request.gpus
        if not self.hosts:
            return f"pool '{self.name}' has no nodes"
        if not self.shape_of(job):
            return why_it_cannot_fit(job.request, self.name, self.hosts)
        if (wanted := job.request.gpu_memory_mib) and wanted > (self.gpu_memory_mib or 0):
            if self.gpu_memory_mib is None:
                return f"the memory of the GPUs of pool '{self.name}' is not known (gpu_memory)"
            return f"the GPUs of pool '{self.name}' have only {format_memory(self.gpu_memory_mib)}"
        if gpus > self.widest_job:
            return f"pool '{self.name}' has parts of GPUs, and a job can use only one of them"
        if job.request.planned and gpus > (widest := self._widest_planned(job)):
            return f"a plan can give it at most {counted(widest, 'GPU')} in pool '{self.name}'"
        ordinary = job.funded and not self._settings.suits_express(gpus, job.protection)
        if ordinary and gpus > max(0, self.hosts.gpus - self._express_reserve):
            return (
                f"it asks for {counted(gpus, 'GPU')} and pool '{self.name}' keeps "
                f"{self._express_reserve} of its {self.hosts.gpus} for express and unfunded work "
                "(express_reserve)"
            )
        return ""

    @property
    def widest_job(self) -> int:
        is_one_each = self.is_sliced and not next(iter(self.hosts)).node.slices_combine
        return 1 if is_one_each else self.hosts.gpus

    def _widest_planned(self, job: Job) -> int:
        """A block spans only whole nodes of a power of two of GPUs, and a replica spans none."""
        sizes = [host.node.capacity.gpus for host in self.hosts]
        largest = max(sizes)
        spans = largest.bit_count() == 1 and not job.is_replica
        return 1 << (largest * (sizes.count(largest) if spans else 1)).bit_length() - 1

    def forget_shapes(self) -> None:
        self._node_counts.clear()
        self._sized_shapes.clear()

    @property
    def pressure(self) -> float:
        """GPUs held and asked for, for each GPU that there is."""
        return (self.hosts.gpus - self.idle_gpus + self.funded.gpus) / max(1, self.hosts.gpus)
