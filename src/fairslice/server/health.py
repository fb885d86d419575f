"""Checking nodes, and repairing those that fail once they are empty."""

import logging
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

from fairslice.execution.engine import Engine, GpuHealth, NodeHealth
from fairslice.execution.events import EngineEvent, RunEnded
from fairslice.model.errors import Unavailable
from fairslice.model.nodes import NodeStatus
from fairslice.model.repairs import Repair, RepairState
from fairslice.model.units import SECOND
from fairslice.server import repairs
from fairslice.server.control.loop import ControlLoop
from fairslice.server.control.transaction import Transaction
from fairslice.server.hooks import HealthOptions
from fairslice.server.repairs import CheckResult
from fairslice.store.database import Database

_CHECKS_AT_ONCE = 8
_WHILE_REPAIRING_SECONDS = 0.5
log = logging.getLogger(__name__)


class Health:
    def __init__(
        self, options: HealthOptions, database: Database, engine: Engine, loop: ControlLoop
    ) -> None:
        self._options = options
        self._database = database
        self._engine = engine
        self._loop = loop
        self._locks: dict[str, threading.Lock] = defaultdict(threading.Lock)
        """One script at a time on each node."""
        self._in_repair: set[str] = set()
        self._gpu_health = engine if isinstance(engine, GpuHealth) else None
        self._checked_at = float("-inf")
        self._node_count = 1

    def step(self) -> float:
        statuses, interval = self._loop.read(lambda s: s.nodes()), self._options.interval / SECOND
        self._node_count = len(statuses)
        if time.monotonic() - self._checked_at >= interval:
            self._check_all(statuses)
            self._checked_at = time.monotonic()
            statuses = self._loop.read(lambda scheduler: scheduler.nodes())
        open_repairs = self._open_repairs()
        for status in statuses:
            if (repair := open_repairs.get(status.node.name)) and self._is_due(repair, status):
                self._in_repair.add(repair.node)
                _in_background(self._repair, repair)
        pause = self._checked_at + interval - time.monotonic()
        draining = any(repair.state is RepairState.DRAINING for repair in open_repairs.values())
        return min(pause, _WHILE_REPAIRING_SECONDS) if draining else pause

    def relay(self, events: list[EngineEvent]) -> None:
        """Pass events on. After a forced kill the node is checked before its GPUs are freed."""
        held = [each for each in events if isinstance(each, RunEnded) and each.ending.forced]
        if passed := [event for event in events if event not in held]:
            self._loop.emit(passed)
        if held:
            _in_background(self._check_then_emit, held)

    def _check_then_emit(self, endings: list[RunEnded]) -> None:
        try:
            runs = self._loop.read(lambda s: [s.current_run(each.key.job_id) for each in endings])
            for node in sorted({node for run in runs if run for node in run.parts}):
                self._check(node)
        finally:
            self._loop.emit([*endings])

    def _open_repairs(self) -> dict[str, Repair]:
        with self._database.reading() as connection:
            return repairs.open_repairs(connection)

    def _check_all(self, statuses: list[NodeStatus]) -> None:
        open_repairs = self._open_repairs()
        due = [
            each.node.name
            for each in statuses
            if _wants_check(each, open_repairs.get(each.node.name))
        ]
        with ThreadPoolExecutor(_CHECKS_AT_ONCE) as pool:
            list(pool.map(self._check, due))

    def _check(self, node: str) -> None:
        """It is made again if the repair has moved on meanwhile, or it could undo a `resume`."""
        max_draining = self._options.max_draining
        limit = max(1, self._node_count // 10) if max_draining is None else max_draining
        has_hook = self._options.repair is not None

        def note(transaction: Transaction, before: Repair | None, result: CheckResult) -> bool:
            if repairs.latest_repair(transaction.connection, node) != before:
                return False
            repairs.note_check(transaction, node, result, limit, has_hook)
            return True

        while node not in self._in_repair:
            with self._database.reading() as connection:
                before = repairs.latest_repair(connection, node)
            result, is_open = self._run_checks(node), before and before.closed_at is None
            if not (any(result) or is_open) or self._loop.change(note, before, result):
                return

    def _run_checks(self, node: str) -> CheckResult:
        with self._locks[node]:
            script, gpus = self._options.check, self._gpu_health
            fault = self._engine.fault(node) if isinstance(self._engine, NodeHealth) else None
            problem = fault or (script.failure(node) if script else None)
            return CheckResult(problem, gpus.gpu_faults(node) if gpus else None)

    def _is_due(self, repair: Repair, status: NodeStatus) -> bool:
        states = (RepairState.DRAINING, RepairState.REPAIRING)
        return (
            repair.state in states and not status.held_gpus and repair.node not in self._in_repair
        )

    def _repair(self, repair: Repair) -> None:
        """One that an earlier server began is only checked: its hook may have rebooted that."""
        node, hook, failure = repair.node, self._options.repair, None
        try:
            is_new = self._loop.change(repairs.begin_repair, node)
            if is_new and hook:
                gpus = self._gpu_health
                with self._locks[node], gpus.under_repair(node) if gpus else nullcontext():
                    words = hook.failure(node, repair.problem)
                failure = words and f"The repair hook failed ({words})."
            result = self._run_checks(node)
            self._loop.change(repairs.finish_repair, node, result, failure)
        finally:
            self._in_repair.discard(node)


def _wants_check(status: NodeStatus, repair: Repair | None) -> bool:
    if repair:
        return repair.state in (*repairs.IN_SERVICE, RepairState.STUCK)
    return status.drain is None or status.in_service


def _in_background(work: Callable[..., None], argument: object) -> None:
    def run() -> None:
        try:
            work(argument)
        except Unavailable as error:
            log.warning("A health check's result could not be stored: %s", error)

    threading.Thread(target=run, name="health", daemon=True).start()
