"""Placing a job on idle GPUs, around the capacity that reservations have claimed."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import NamedTuple

from fairslice.model.resources import NOTHING, Resources
from fairslice.model.units import NEVER, Millis
from fairslice.scheduler.allocations import Allocation, Cap, Host, Hosts, Placement
from fairslice.scheduler.shapes import Shape, pack_roles

LeavesAt = Callable[[Allocation], Millis]
"""When an allocation can be given notice on behalf of some reservation, or should have finished."""


class Backfill(NamedTuple):
    """How a job may pass a reservation although its protection does not end before it."""

    forecasts_until: Millis = 0
    """It is forecast to be over by then."""
    short_span: Millis = 0
    short_until: Millis = 0
    """Or it is this short, and ends before the protections that the reservation waits for."""


_NO_BACKFILL = Backfill()


@dataclass(slots=True)
class Claim:
    start: Millis
    end: Millis
    need: Resources
    spare: Resources
    """What others may still have here between the start and the end."""
    job_id: int | None
    leaving: Collection[Allocation] = ()
    """Those that it counts on to be gone by its start."""
    backfill: Backfill = _NO_BACKFILL

    def overlaps(self, start: Millis, shape: Shape) -> bool:
        end = start + shape.span
        if end <= self.start or self.end <= start:
            return False
        forecasts_until, short_span, short_until = self.backfill
        if shape.span <= short_span and end <= short_until:
            return False
        return start + shape.likely_span > forecasts_until


class Claims:
    """What reservations keep on hosts and under caps, during one cycle."""

    def __init__(self) -> None:
        self.by_place: dict[Host | Cap, list[Claim]] = {}

    def claim_host(
        self,
        host: Host,
        need: Resources,
        period: tuple[Millis, Millis],
        leaves_at: LeavesAt,
        job_id: int | None = None,
        backfill: Backfill = _NO_BACKFILL,
    ) -> None:
        if job_id is not None and need == host.node.capacity:
            # A job's slot begins only when all of them can have left.
            self._add(host, Claim(*period, need, NOTHING, job_id, [*host.allocations], backfill))
            return
        room, leaving = host.soon, []
        if (host.node.foreign_until or NEVER) <= period[0]:
            room += host.node.foreign
        for allocation, part in host.allocations.items():
            if not allocation.stopping and leaves_at(allocation) + allocation.grace <= period[0]:
                room += part
                leaving.append(allocation)
        self._add(host, Claim(*period, need, room - need, job_id, leaving, backfill))

    def claim_cap(
        self, cap: Cap, gpus: int, start: Millis, leaves_at: LeavesAt, job_id: int
    ) -> None:
        staying = sum(each.gpus for each in cap.allocations if leaves_at(each) + each.grace > start)
        spare = Resources(cap.limit - staying - gpus)
        self._add(cap, Claim(start, NEVER, Resources(gpus), spare, job_id))

    def _add(self, place: Host | Cap, new: Claim) -> None:
        others = self.by_place.setdefault(place, [])
        for other in others:
            if other.start <= new.start < other.end:
                new.spare -= other.need
            if new.start <= other.start < new.end:
                other.spare -= new.need
        others.append(new)

    def obstacle(
        self, place: Host | Cap, need: Resources, start: Millis, shape: Shape
    ) -> Claim | None:
        """A claim that forbids a job of this shape to have `need` here from `start` on."""
        for claim in self.by_place.get(place, ()):
            if claim.overlaps(start, shape) and not claim.spare.covers(need):
                return claim
        return None

    def is_reserved(self, host: Host) -> bool:
        return any(claim.job_id is not None for claim in self.by_place.get(host, ()))

    def drop_job_claims(self, hosts: Iterable[Host], but_for: Collection[int]) -> None:
        for host in self.by_place.keys() & hosts:
            held = self.by_place[host]
            self.by_place[host] = [h for h in held if h.job_id is None or h.job_id in but_for]

    def without(self, job_id: int) -> "Claims":
        """A copy in which the job is not in its own way."""
        others = Claims()
        for place, held in self.by_place.items():
            others.by_place[place] = [replace(claim) for claim in held if claim.job_id != job_id]
        return others

    def spare_gpus(self, host: Host, start: Millis, shape: Shape) -> int:
        spare = host.node.capacity.gpus
        for claim in self.by_place.get(host, ()):
            if claim.overlaps(start, shape) and claim.spare.gpus < spare:
                spare = claim.spare.gpus
        return spare

    def unclaimed(self, host: Host, room: Resources, start: Millis, shape: Shape) -> Resources:
        """As much of `room` as a job of this shape may have here from `start` on."""
        for claim in self.by_place.get(host, ()):
            if claim.overlaps(start, shape):
                room = room.up_to(claim.spare)
        return room

    def admit(
        self, placement: Placement, caps: Iterable[Cap], start: Millis, shape: Shape
    ) -> tuple[tuple[int, ...], bool]:
        """Count a newcomer against the claims.

        Return the jobs that it is backfilled before, and whether that rests on its forecast.
        """
        if not self.by_place:
            return (), False
        gpus = Resources(sum(part.gpus for part in placement.values()))
        backfilled_before, guessed = set(), False
        taken: list[tuple[Host | Cap, Resources]] = [(cap, gpus) for cap in caps]
        taken += placement.items()
        for place, part in taken:
            for claim in self.by_place.get(place, ()):
                if claim.overlaps(start, shape):
                    claim.spare -= part
                elif claim.job_id is not None:
                    backfilled_before.add(claim.job_id)
                    guessed |= start < claim.end and claim.start < start + shape.span
        return tuple(sorted(backfilled_before)), guessed


_by_name = attrgetter("name")


def place_on_idle(shape: Shape, hosts: Hosts, claims: Claims, now: Millis) -> Placement | None:
    """Pack tightly, so that whole nodes stay free."""
    if shape.avoided:
        others = frozenset(host.name for host in hosts if shape.allows(host.node)) - shape.avoided
        elsewhere = shape._replace(only_nodes=others, avoided=None)
        if placement := place_on_idle(elsewhere, hosts, claims, now):
            return placement
    if shape.roles:
        return place_roles(shape, idle_rooms(hosts), claims, now)
    sizes = [gpus for gpus in hosts.by_idle_gpus if gpus >= shape.width]
    if not sizes:
        return None
    if shape.node_count == 1 and shape.gpus < hosts.widest:
        holes = (hosts.by_idle_gpus[gpus] for gpus in sizes if gpus < hosts.widest)
        rooms = {host: host.idle for same in holes for host in same}
        if rooms and (placement := place_in_rooms(shape, rooms, claims, now)):
            return placement
        sizes = [gpus for gpus in sizes if gpus == hosts.widest]
    is_first_fit_best = shape.node_count == 1 or (
        not hosts.has_racks and shape.gpus == shape.width * shape.node_count
    )
    fitting: dict[Host, Resources] = {}
    for gpus in sorted(sizes):
        for host in sorted(hosts.by_idle_gpus[gpus], key=_by_name):
            if _fits(shape, shape.width, host, host.idle, claims, now):
                fitting[host] = host.idle
                if is_first_fit_best and len(fitting) == shape.node_count:
                    return {host: shape.need(host.node, shape.width) for host in fitting}
    if len(fitting) < shape.node_count:
        return None
    preferred = list(fitting)
    if shape.node_count > 1 and hosts.has_racks:
        racks = by_rack(fitting)
        for rack in sorted(racks, key=len):
            if placement := _fill(shape, rack, fitting, claims, now):
                return placement
        preferred = [host for rack in sorted(racks, key=len, reverse=True) for host in rack]
    return _fill(shape, preferred, fitting, claims, now)


def idle_rooms(hosts: Hosts) -> dict[Host, Resources]:
    return {host: host.idle for same in hosts.by_idle_gpus.values() for host in same}


def place_in_rooms(
    shape: Shape, rooms: Mapping[Host, Resources], claims: Claims, start: Millis
) -> Placement | None:
    """A small job goes where it least delays the time when a node comes free, and then tightly."""

    def cost(host: Host) -> tuple[bool, Millis, int, str]:
        delay = start + shape.likely_span - host.clear_at(start)
        is_small = shape.width < host.node.capacity.gpus
        return not host.allocations, max(0, delay) * is_small, rooms[host].gpus, host.name

    width = shape.width
    roomy = (host for host, room in rooms.items() if room.gpus >= width and host.usable)
    return _fill(shape, sorted(roomy, key=cost), rooms, claims, start)


def place_roles(
    shape: Shape, rooms: Mapping[Host, Resources], claims: Claims, start: Millis
) -> Placement | None:
    """Place a gang in the given room on each host, inside one rack if one can hold it."""
    rooms = {
        host: claims.unclaimed(host, room, start, shape)
        for host, room in rooms.items()
        if shape.allows(host.node)
    }
    if (anywhere := pack_roles(shape.roles, rooms)) and len(by_rack(anywhere)) > 1:
        racks = ({host: rooms[host] for host in rack} for rack in by_rack(rooms))
        return next(filter(None, (pack_roles(shape.roles, rack) for rack in racks)), anywhere)
    return anywhere


def by_rack(hosts: Iterable[Host]) -> list[list[Host]]:
    racks = defaultdict(list)
    for host in hosts:
        racks[host.node.rack].append(host)
    return [racks[name] for name in sorted(racks)]


def _fits(
    shape: Shape, gpus: int, host: Host, room: Resources, claims: Claims, now: Millis
) -> bool:
    need = shape.need(host.node, gpus)
    return (
        room.covers(need)
        and shape.allows(host.node)
        and not claims.obstacle(host, need, now, shape)
        and has_memory_for(shape, host, need)
    )


def has_memory_for(shape: Shape, host: Host, need: Resources) -> bool:
    """Jobs without GPUs borrow from the GPUs' portions, and never from what a job has named."""
    if shape.memory_mib is None or not host.cpu_only.memory_mib:
        return True
    return (
        need.memory_mib - host.node.capacity.portion(need.gpus).memory_mib // 2
        <= host.spare_memory()
    )


def _fill(
    shape: Shape,
    preferred: list[Host],
    rooms: Mapping[Host, Resources],
    claims: Claims,
    now: Millis,
) -> Placement | None:
    placement: Placement = {}
    for gpus in shape.parts:
        for host in preferred:
            if host not in placement and _fits(shape, gpus, host, rooms[host], claims, now):
                placement[host] = shape.need(host.node, gpus)
                break
        else:
            return None
    return placement
