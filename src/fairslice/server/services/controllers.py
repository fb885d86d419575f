"""Starting a controller for each service, and telling it of what the control loop commits."""

import threading
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from queue import SimpleQueue

from fairslice.execution.engine import Engine
from fairslice.execution.proxies import ProxyHost
from fairslice.model.errors import Unavailable
from fairslice.model.jobs import JobState
from fairslice.model.planning import Service
from fairslice.model.reservations import Purpose
from fairslice.model.runs import Cause
from fairslice.server.background import PeriodicTask
from fairslice.server.control.loop import ControlLoop
from fairslice.server.control.transaction import Transaction
from fairslice.server.planning.plan import Planning
from fairslice.server.planning.replicas import exit_message
from fairslice.server.services import rollouts
from fairslice.server.services.controller import ServiceController, ServiceStatus, Situation
from fairslice.server.services.listening import choose_address
from fairslice.server.services.local_proxies import LocalProxies
from fairslice.store import records, services
from fairslice.store.database import Database

_SECONDS_BETWEEN_LOOKS = 10.0
_SECONDS_WITH_NO_SERVICE = 600.0
_SECONDS_FOR_A_PROXY = 5.0


class ServiceControllers:
    def __init__(
        self, database: Database, engine: Engine, loop: ControlLoop, planning: Planning, home: Path
    ) -> None:
        self._database, self._engine, self._loop, self._planning = database, engine, loop, planning
        self._proxies: ProxyHost = (
            engine if isinstance(engine, ProxyHost) else LocalProxies(home / "proxies")
        )
        self._by_id: dict[int, ServiceController] = {}
        self._failures: SimpleQueue[tuple[int, int, str]] = SimpleQueue()
        self._lock = threading.Lock()
        self._is_running = False
        self._task = PeriodicTask("services", self._step)

    def start(self) -> None:
        self._is_running = True
        self._loop.observers.append(self._observe)
        self._task.start()

    def stop(self) -> None:
        """The proxies go on."""
        self._is_running = False
        self._task.stop()
        for controller in list(self._by_id.values()):
            controller.stop()

    def status(self, service_id: int) -> ServiceStatus:
        controller = self._by_id.get(service_id)
        return controller.status if controller else ServiceStatus()

    def catch_up(self, service_id: int) -> None:
        """For a caller who has changed the service, and is about to use its address."""
        self._tell_controllers()
        if controller := self._by_id.get(service_id):
            controller.wait_for_look(_SECONDS_FOR_A_PROXY)

    def _observe(self, transaction: Transaction, _seconds: float) -> None:
        replicas = [job for job in transaction.changed_jobs if job.is_replica]
        for job in replicas:
            has_exited = job.state in (JobState.FAILED, JobState.SUCCEEDED)
            planned = job.request.planned
            if has_exited and planned and job.service_id and job.cause is not Cause.NODE_FAILED:
                self._failures.put((job.service_id, planned.version, exit_message(job.id)))
        has_changed = transaction.plan_is_stale or transaction.services_changed
        moves_replicas = any(
            each.nodes or any(purpose is Purpose.DRAIN for purpose, _ in each.reservations)
            for each in transaction.cycles
        )
        if replicas or has_changed or (self._by_id and moves_replicas):
            self._task.wake()

    def _step(self) -> float:
        while not self._failures.empty():
            self._loop.change(rollouts.give_up, self._planning.backoff, *self._failures.get())
        self._tell_controllers()
        with self._lock:
            left = self._proxies.proxied_services() if self._is_running else ()
            for service_id in set(left) - self._by_id.keys():
                with suppress(Unavailable):
                    self._proxies.stop_proxy(service_id)
        return _SECONDS_BETWEEN_LOOKS if self._by_id else _SECONDS_WITH_NO_SERVICE

    def _tell_controllers(self) -> None:
        """A deleted service keeps its controller until its replicas have stopped."""
        with self._lock:
            if not self._is_running:
                return
            replicas = defaultdict(list)
            for replica in self._loop.read(rollouts.replicas_in):
                replicas[replica.service_id].append(replica)
            with self._database.reading() as connection:
                known = {each.id: each for each in services.active(connection)}
                for service_id in (replicas.keys() | self._by_id.keys()) - known.keys():
                    known[service_id] = records.get(connection, Service, service_id)
            for service in known.values():
                if not service.listen and service.deleted_at is None:
                    service = self._loop.change(_give_address, service.id)
                self._tell(Situation(service, replicas[service.id]))

    def _tell(self, situation: Situation) -> None:
        service, controller = situation.service, self._by_id.get(situation.service.id)
        if controller is None:
            self._by_id[service.id] = ServiceController(
                situation, self._database, self._engine, self._loop, self._planning, self._proxies
            )
            return
        controller.tell(situation)
        if service.deleted_at is not None and not situation.replicas:
            controller.wait_for_look(_SECONDS_FOR_A_PROXY)
            self._by_id.pop(service.id).stop()
            self._task.wake()


def _give_address(transaction: Transaction, service_id: int) -> Service:
    """For a service of the first release, which had no proxies."""
    connection = transaction.connection
    taken = [each.listen for each in services.active(connection) if each.listen]
    service = records.get(connection, Service, service_id)
    return records.save(connection, replace(service, listen=choose_address("", None, taken)))
