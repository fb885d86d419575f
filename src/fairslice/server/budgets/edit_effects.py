"""Describes an edit of the budgets in words: what differs, and what it does to jobs and grants."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict

from fairslice.model.budget_edits import changed_budgets
from fairslice.model.budgets import Budget, BudgetTree
from fairslice.model.errors import abridge
from fairslice.model.jobs import Job, JobState
from fairslice.model.planning import Service
from fairslice.model.requests import ProtectionRules
from fairslice.model.settings import DURATION_SETTINGS, STATEMENT_SETTINGS, Settings
from fairslice.model.shares import effective_shares
from fairslice.model.targets import DURATIONS, TargetSettings
from fairslice.model.units import Millis, counted, exact_duration, format_duration
from fairslice.planning.live.demand import covered_replicas
from fairslice.scheduler import Scheduler


def budget_differences(old: BudgetTree, new: BudgetTree) -> list[str]:
    known, lines = {budget.id for budget in old.with_closed()}, []
    for before, after in changed_budgets(old, new):
        path = new.path(after.id)
        if after.closed:
            lines.append(f"- {old.path(after.id)}: closed")
        elif before is None:
            plain = Budget(after.id, after.parent_id, after.name, after.share)
            changes = [f"share {after.share:g}%", *_changed_fields(plain, after)]
            lines.append(
                f"+ {path}: {'reopened, ' if after.id in known else ''}{', '.join(changes)}"
            )
        else:
            changes = list(_changed_fields(before, after))
            if (before.parent_id, before.name) != (after.parent_id, after.name):
                verb = "renamed" if before.parent_id == after.parent_id else "moved"
                changes.insert(0, f"{verb} from {old.path(after.id)}")
            lines.append(f"~ {path}: {', '.join(changes) or 'people reordered'}")
    return lines


def _changed_fields(before: Budget, after: Budget) -> Iterator[str]:
    if before.share != after.share:
        yield f"share {before.share:g}% -> {after.share:g}%"
    for pool in sorted(before.pool_shares.keys() | after.pool_shares.keys()):
        if before.pool_shares.get(pool) != after.pool_shares.get(pool):
            yield f"share in {pool} {before.share_in(pool):g}% -> {after.share_in(pool):g}%"
    if before.max_gpus != after.max_gpus:
        yield f"max_gpus {_plain(before.max_gpus)} -> {_plain(after.max_gpus)}"
    for name in ("max_min_runtime", "max_runtime", "default_resumable"):
        if (values := (getattr(before, name), getattr(after, name)))[0] != values[1]:
            shown = map(_length if name in DURATION_SETTINGS else _plain, values)
            yield f"{name} {' -> '.join(shown)}"
    if before.shared_priority != after.shared_priority:
        yield f"shared_priority {'on' if after.shared_priority else 'off'}"
    for role in ("managers", "members"):
        was, now = getattr(before, role), getattr(after, role)
        names = [f"+{name}" for name in now if name not in was]
        if names := names + [f"-{name}" for name in was if name not in now]:
            yield f"{role} {' '.join(names)}"


def setting_differences(old: Settings, new: Settings) -> list[str]:
    lines = []
    for name in Settings.__slots__:
        if (values := (getattr(old, name), getattr(new, name)))[0] != values[1]:
            shown = map(_length if name in DURATION_SETTINGS else _plain, values)
            section = "statements" if name in STATEMENT_SETTINGS else "scheduling"
            lines.append(f"~ {section}: {name} {' -> '.join(shown)}")
    return lines


def target_differences(old: TargetSettings | None, new: TargetSettings | None) -> list[str]:
    if new is None:
        return ["- targets"] * (old is not None)
    before, after = (_flattened(each) for each in (old or TargetSettings(), new))
    return ["+ targets"] * (old is None) + [
        f"~ targets: {name} {before.get(name, 'none')} -> {after.get(name, 'none')}"
        for name in after | before
        if before.get(name) != after.get(name)
    ]


def _flattened(targets: TargetSettings) -> dict[str, str]:
    values = asdict(targets)
    for domain in values.pop("domains"):
        name = f"domain {domain.pop('name')}"
        values[name] = {key: value for key, value in domain.items() if value is not None}
    return {name: (_length if name in DURATIONS else _plain)(v) for name, v in values.items()}


def _length(length: Millis | None) -> str:
    return "none" if length is None else exact_duration(length)


def _plain(value: object) -> str:
    if isinstance(value, dict):
        value = " ".join(f"{key}={_plain(item)}" for key, item in value.items()) or None
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return str(value).lower() if value is None or isinstance(value, bool) else str(value)


def lowered_limits(
    scheduler: Scheduler, new: BudgetTree, settings: Settings
) -> Iterator[tuple[Job, Millis]]:
    """The jobs that ask for more protection than they may now have. A closed budget gives none."""
    rules = {budget.id: ProtectionRules.of(settings, new, budget.id) for budget in new}
    for job in scheduler.jobs.values():
        if job.request.budget_id is None or job.is_replica:
            continue
        if (own := rules.get(job.request.budget_id)) and not job.is_bound_by_lab_limits:
            continue
        if job.request.min_runtime > (limit := own.longest(job.request.resumable) if own else 0):
            yield job, limit


def effects_of(scheduler: Scheduler, new: BudgetTree, settings: Settings) -> Iterator[str]:
    old, own_jobs = scheduler.budgets, defaultdict(list)
    for job in scheduler.jobs.values():
        own_jobs[job.request.budget_id].append(job)
    for budget in old:
        was, path, found = old.path(budget.id), new.path(budget.id), own_jobs.get(budget.id, [])
        if new[budget.id].closed:
            yield f"{was} keeps its history and takes no more jobs. {_unfunding(found)}".strip()
            continue
        if path != was and not old.children(budget.id):
            jobs = f" and its {counted(len(found), 'job')}" if found else ""
            advice = "" if new.children(budget.id) else " New jobs must use that name."
            yield f"{was} takes its history{jobs} along to {path}.{advice}"
        if found and new.children(budget.id) and not old.children(budget.id):
            yield (
                f"{path} is now divided and takes no more jobs itself. What it has "
                f"({counted(len(found), 'job')}) goes on, ranking like one more budget in it."
            )
        yield from _caps(old, new, budget.id, found)
        yield from _departures(old, new, budget.id, found)
    yield from _lower_protection(scheduler, new, settings)
    yield from _new_defaults(scheduler, new, settings)
    for grant in scheduler.grants:
        if new[grant.budget_id].closed:
            yield f"Grant {grant.id} to {old.path(grant.budget_id)} ends."
        elif new[grant.budget_id].parent_id != old[grant.budget_id].parent_id:
            yield f"Grant {grant.id} goes on, at the cost of the new siblings."


def effects_on_services(
    scheduler: Scheduler, new: BudgetTree, services: Sequence[Service]
) -> Iterator[str]:
    old, sizes = scheduler.budgets, scheduler.pool_sizes

    def guaranteed(tree: BudgetTree) -> Counter[int]:
        entitled = {}
        for pool in {each.pool for each in services}:
            shares = effective_shares(tree, pool, scheduler.grants, scheduler.steering)
            entitled[pool] = {
                key: each.of_pool * sizes.get(pool, 0) for key, each in shares.items()
            }
        return covered_replicas(tree, entitled, services)

    before, after = guaranteed(old), guaranteed(new)
    for service in (each for each in services if not old[each.budget_id].closed):
        if new[service.budget_id].closed:
            yield (
                f"Service {service.name} gets no new replicas. Those that it has run on, and can "
                "be stopped for other work once their protection ends."
            )
        elif after[service.id] < before[service.id]:
            yield (
                f"Service {service.name} is now guaranteed {after[service.id]} of its minimum of "
                f"{counted(service.min_replicas, 'replica')}, and later plans can take the rest."
            )


def _lower_protection(scheduler: Scheduler, new: BudgetTree, settings: Settings) -> Iterator[str]:
    lowered = Counter(
        (
            job.request.budget_id,
            to,
            job.request.resumable,
            not job.request.resumable and job.state is not JobState.WAITING,
        )
        for job, to in lowered_limits(scheduler, new, settings)
    )
    for (budget_id, limit, resumable, is_last_run), number in lowered.items():
        if budget_id is None or new[budget_id].closed:
            continue
        where, length = f"In {new.path(budget_id)}, the protection of", format_duration(limit)
        if is_last_run:
            yield (
                f"{where} {counted(number, 'running job')} that cannot resume stays as it is. "
                f"An extension can be for {length} at most."
            )
        elif resumable:
            yield f"{where} {counted(number, 'job')} drops to {length} from the next run on."
        else:
            yield (
                f"{where} {counted(number, 'waiting job')} that cannot resume drops to {length}. "
                "After that such a job can be ended, unless it is extended."
            )


def _new_defaults(scheduler: Scheduler, new: BudgetTree, settings: Settings) -> Iterator[str]:
    old, changed = scheduler.budgets, defaultdict(list)
    for leaf in {budget.id for budget in old} & {budget.id for budget in new.leaves()}:
        before = ProtectionRules.of(scheduler.settings, old, leaf).default_resumable
        if (after := ProtectionRules.of(settings, new, leaf).default_resumable) != before:
            changed[after].append(new.path(leaf))
    for resumable, paths in changed.items():
        outcome = (
            "can be stopped and started again from the beginning, unless they give --no-resume"
            if resumable
            else "run to their end, unless they opt in to turns"
        )
        yield f"In {abridge(sorted(paths))}, new jobs {outcome}. Existing jobs are not changed."


def overruled_shares(
    old: BudgetTree, new: BudgetTree, targets: TargetSettings | None
) -> Iterator[str]:
    for domain in targets.domains if targets and not targets.preview else ():
        path = f"{targets and targets.under}/{domain.name}".strip("/")
        if (before := old.find(path)) and before.share != new.named(path).share:
            yield f"{path} is a domain, so the controller sets the share that counts."


def _unfunding(found: list[Job]) -> str:
    waiting = sum(job.state is JobState.WAITING for job in found)
    words = [f"Now unfunded: {counted(waiting, 'waiting job')}."] if waiting else []
    if running := len(found) - waiting:
        words.append(
            f"Protected and charged as before until stopped, and unfunded after that: "
            f"{counted(running, 'running job')}."
        )
    return " ".join(words)


def _caps(old: BudgetTree, new: BudgetTree, budget_id: int, found: list[Job]) -> Iterator[str]:
    def cap(tree: BudgetTree) -> float:
        caps = (budget.max_gpus for budget in tree.lineage(budget_id))
        return min((each for each in caps if each is not None), default=float("inf"))

    if too_large := sum(job.funded and cap(new) < job.request.gpus <= cap(old) for job in found):
        yield (
            f"In {new.path(budget_id)}, {counted(too_large, 'job')} cannot start or resume under "
            "the new max_gpus, and will wait. Nothing is stopped for it."
        )


def _departures(
    old: BudgetTree, new: BudgetTree, budget_id: int, found: list[Job]
) -> Iterator[str]:
    for owner, number in Counter(job.owner for job in found).items():
        if old.may_spend(owner, budget_id) and not new.may_spend(owner, budget_id):
            yield (
                f"{owner} can no longer submit to {new.path(budget_id)}, but keeps "
                f"{counted(number, 'job')} there until somebody cancels them."
            )
