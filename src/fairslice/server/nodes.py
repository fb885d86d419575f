"""Nodes: their routes and views, and draining and resuming them."""

from dataclasses import replace

from fastapi import APIRouter
from pydantic import Field

from fairslice.execution.engine import DrainMirror, Engine, GpuHealth, strangers_of
from fairslice.model.errors import Conflict
from fairslice.model.journal import Subject
from fairslice.model.nodes import Node, NodeStatus
from fairslice.model.people import Person
from fairslice.model.repairs import Repair, RepairState
from fairslice.model.resources import MILLI
from fairslice.model.units import millis_of, rfc3339, rfc3339_or_none, to_the_minute
from fairslice.model.views import NodeView, Page, RepairCounts, RepairView, StrangerView
from fairslice.scheduler import Scheduler
from fairslice.server import repairs
from fairslice.server.auth.access import require_admin
from fairslice.server.context import Caller, Cursor, Filter, Limit, Server, page_of
from fairslice.server.control.loop import ControlLoop
from fairslice.server.control.transaction import Transaction
from fairslice.server.validation import Body, Label, Moment
from fairslice.store import records

router = APIRouter(tags=["nodes"])
_MIRROR_SECONDS = 2.0


class DrainRequest(Body):
    force: bool = Field(False, description="Give notice to protected runs too.")
    reason: Label = ""
    at: Moment | None = Field(None, description="When it should be empty. By default, now.")


@router.get("/nodes")
def list_nodes(server: Server) -> list[NodeView]:
    statuses = server.loop.read(lambda scheduler: scheduler.nodes())
    with server.database.reading() as connection:
        under_way = repairs.open_repairs(connection)
    return [
        node_view(each, server.engine.isolation, under_way.get(each.node.name)) for each in statuses
    ]


@router.post("/nodes/{name}/drain")
def drain_node(
    name: str, server: Server, caller: Caller, request: DrainRequest | None = None
) -> NodeView:
    """Runs leave as their protection ends, and only jobs that fit before `at` may still start."""
    require_admin(caller, "drain a node")
    given = request or DrainRequest.model_validate({})
    server.loop.change(drain, name, given, caller)
    return next(node for node in list_nodes(server) if node.name == name)


@router.post("/nodes/{name}/resume")
def resume_node(name: str, server: Server, caller: Caller) -> NodeView:
    require_admin(caller, "resume a node")
    server.loop.change(resume, name, caller, server.engine)
    return next(node for node in list_nodes(server) if node.name == name)


@router.get("/repairs")
def list_repairs(
    server: Server, node: Filter = None, cursor: Cursor = None, limit: Limit = 50
) -> Page[RepairView]:
    with server.database.reading() as connection:
        found = records.newest(connection, Repair, before=cursor, limit=limit + 1, node=node)
    return page_of(found, limit, repair_view)


@router.get("/repairs/counts")
def count_repairs(server: Server) -> RepairCounts:
    with server.database.reading() as connection:
        return repair_counts(records.count_repairs(connection))


@router.get("/strangers")
def list_strangers(server: Server, caller: Caller) -> list[StrangerView]:
    """GPU processes that belong to no run."""
    require_admin(caller, "list other people's processes")
    return strangers_of(server.engine)


def drain(transaction: Transaction, node: str, request: DrainRequest, operator: Person) -> None:
    repair = repairs.open_repairs(transaction.connection).get(node)
    if repair and repair.state is RepairState.GPU_OUT:
        repair = None
    # A node that is known to be faulty is not put back to work until a later time.
    at = millis_of(request.at) if request.at and not repair else None
    earlier = next(
        (each.drain for each in transaction.scheduler.nodes() if each.node.name == node), None
    )
    is_own = earlier and transaction.scheduler.has_own_drain(node)
    reason = request.reason or (earlier.note if earlier and is_own else "")
    transaction.scheduler.drain(node, at, request.force, reason)
    options = (f" by {to_the_minute(at)}" if at else "") + (", forced" if request.force else "")
    transaction.log_change(operator, request.reason, Subject.NODES, [f"~ {node}: drain{options}"])
    if repair:
        repairs.set_state(
            transaction, repair, RepairState.WITH_OPERATOR, f"{operator.name} has taken it over."
        )


def resume(
    transaction: Transaction, node: str, operator: Person, engine: Engine | DrainMirror
) -> None:
    known = transaction.scheduler.node(node)
    why = known and (known.cordon or known.closed)
    if why and not transaction.scheduler.has_own_drain(node):
        raise Conflict(f"Node {node} returns by itself once this is no longer so: {why}.")
    transaction.scheduler.resume(node)
    transaction.log_change(operator, "", Subject.NODES, [f"~ {node}: resume"])
    if repair := repairs.open_repairs(transaction.connection).get(node):
        if isinstance(engine, GpuHealth):
            # Before the commit, so that no later check finds the errors that were accepted.
            engine.clear_errors(node)
        repair = replace(repair, needed_person=True)
        repairs.set_state(
            transaction, repair, RepairState.DONE, f"{operator.name} has put it back in service."
        )


def node_view(status: NodeStatus, isolation: str, repair: Repair | None) -> NodeView:
    node = status.node
    return NodeView(
        name=node.name,
        state=status.state.value,
        gpus=node.capacity.gpus,
        pool=node.pool,
        gpus_held=status.held_gpus,
        gpus_foreign=node.foreign.gpus,
        cpus=node.capacity.millicpus / MILLI,
        memory_mib=node.capacity.memory_mib,
        jobs=status.job_ids,
        drained_at=rfc3339_or_none(status.drained_at),
        drain_reason=status.drain.note if status.drain else why_out_of_use(node),
        isolation=isolation,
        drain_at=rfc3339(status.drain.start) if status.drain else None,
        repair=repair.state.value if repair else None,
    )


def why_out_of_use(node: Node) -> str | None:
    if node.set_aside_until is None:
        return node.closed or None
    return f"set aside until {to_the_minute(node.set_aside_until)}: it turned several jobs away"


def repair_view(repair: Repair) -> RepairView:
    return RepairView(
        id=repair.id,
        node=repair.node,
        problem=repair.problem,
        state=repair.state.value,
        opened=rfc3339(repair.opened_at),
        closed=rfc3339_or_none(repair.closed_at),
        needed_person=repair.needed_person,
        detail=repair.detail,
    )


def repair_counts(counts: dict[tuple[bool, bool], int]) -> RepairCounts:
    """`counts` go by whether a repair is over, and whether it needed a person."""
    needed_person = sum(number for (_, person), number in counts.items() if person)
    return RepairCounts(counts.get((True, False), 0), needed_person, counts.get((False, False), 0))


def mirror_drains(mirror: DrainMirror, loop: ControlLoop, engine: str) -> float:
    """Keeps the cluster's own drains in step with fairslice's."""
    if lifted := mirror.mirror_drains(loop.read(_own_drains)):
        loop.change(_resume_lifted, lifted, Person(engine, engine), mirror)
    return _MIRROR_SECONDS


def _own_drains(scheduler: Scheduler) -> dict[str, str]:
    return {
        status.node.name: status.drain.note
        for status in scheduler.nodes()
        if status.drain
        and status.drain.start <= scheduler.now
        and scheduler.has_own_drain(status.node.name)
        # Short work fills such a node, and Slurm would start none on one that it drains.
        and not (status.drain.fills and any(scheduler.jobs[n].runs_to_end for n in status.job_ids))
    }


def _resume_lifted(
    transaction: Transaction, nodes: list[str], operator: Person, mirror: DrainMirror
) -> None:
    for node in _own_drains(transaction.scheduler).keys() & nodes:
        resume(transaction, node, operator, mirror)
