"""Turning a submission into jobs: who pays, what they ask for and what they launch."""

import hashlib
import json
import os
import re
from dataclasses import replace

from sqlalchemy import Connection

from fairslice.model.budgets import BudgetTree
from fairslice.model.errors import Conflict, Forbidden, InvalidInput, abridge
from fairslice.model.jobs import Job
from fairslice.model.launch import Launch, Snapshot
from fairslice.model.people import TOKEN_PATTERN, Person
from fairslice.model.planning import DEFAULT_WEIGHT, Planned
from fairslice.model.requests import parse_priority, request_with_defaults
from fairslice.model.resources import MILLI
from fairslice.model.settings import Settings
from fairslice.model.text import printable
from fairslice.model.units import MINUTE, SECOND, Millis, parse_duration, parse_memory
from fairslice.planning.live.rolling import as_block
from fairslice.scheduler import Scheduler
from fairslice.scheduler.job_table import dependency_failed
from fairslice.server.auth.access import require_manager, require_member
from fairslice.server.context import LeaderServices
from fairslice.server.control.transaction import Transaction
from fairslice.server.data_dir import SOCKET
from fairslice.server.jobs.forecasts import SubmissionForecast
from fairslice.server.jobs.request import (
    Code,
    JobProgram,
    JobSubmission,
    Program,
    parse_array,
    parse_pools,
    parse_raw_variables,
    parse_signal,
)
from fairslice.server.validation import parsed
from fairslice.store import jobs, snapshots
from fairslice.store.jobs import StoredJob

_DEFAULT_WARNING = 2 * MINUTE
_MAX_ARRAY_BYTES = 64 << 20
INDEX = "{array_index}"
_SCRIPT = re.compile(r"(?!-)[^\s=]*\.(?:py|sh)")
_EARLIER_JOBS = 5
_MARGIN = 1.1


def launch_of(request: JobSubmission, person: Person, server: LeaderServices) -> Launch:
    if request.interactive and (request.array or request.retries):
        raise InvalidInput("A shell cannot be a job array or have retries.")
    if request.interactive and request.output:
        raise InvalidInput("output: a shell has a terminal in its place.")
    if request.output and not request.output.startswith("/"):
        raise InvalidInput("output: it must be an absolute path.")
    if request.ports and not request.interactive:
        raise InvalidInput("ports: only a shell has them.")
    for name in () if request.block else ("work", "weight"):
        if getattr(request, name) is not None:
            raise InvalidInput(f"{name}: only a block has this. Add --block.")
    if not request.gpus and (request.block or request.max_gpus or request.forecast):
        raise InvalidInput("--gpus: a block, a range and a forecast each need at least 1 GPU.")
    if (request.max_gpus or request.gpus) < request.gpus:
        raise InvalidInput("--gpus: write the least number first, as in 2-8.")
    signal = parsed(request, "warn_signal", parse_signal)
    warn_before = parsed(request, "warn_before", parse_duration)
    return replace(
        program_of(request, person),
        warn_before=(_DEFAULT_WARNING if signal else 0) if warn_before is None else warn_before,
        warn_signal=signal,
        interactive=request.interactive,
        ports=request.ports,
        server_url=_server_url(request, server),
        has_token=request.api_access,
        output=request.output and request.output.replace(INDEX, "%a"),
    )


def _server_url(request: JobSubmission, server: LeaderServices) -> str | None:
    """A job beside the server needs no token, since the socket tells whose job is calling."""
    if request.api_access:
        return request.server_url
    is_beside = server.options.engine == "local" and not request.interactive
    return f"unix://{server.home / SOCKET}" if is_beside else None


def is_elastic(request: JobSubmission) -> bool:
    return not request.block and (request.max_gpus or 0) > request.gpus


def program_of(request: Program, person: Person) -> Launch:
    raw = parsed(request, "raw_environment", parse_raw_variables) or {}
    if raw and (request.image or not isinstance(request, JobProgram)):
        raise InvalidInput(
            f"The variable {printable(min(raw))} is not UTF-8, so it cannot be given to "
            f"{'an image' if request.image else 'a service'}. Unset it, or change its value."
        )
    environment = {
        name: value
        for name, value in (request.environment | raw).items()
        if name != "FAIRSLICE_TOKEN" and not TOKEN_PATTERN.search(value)
    }
    return Launch(
        request.command,
        request.directory,
        person.unix_user,
        request.umask,
        environment,
        image=request.image,
        snapshot=snapshot_of(request.code, request.directory),
        watched=request.watched,
        set_variables=request.set_variables,
    )


def snapshot_of(code: Code | None, directory: str) -> Snapshot | None:
    if code is None:
        return None
    is_plain = all(os.path.normpath(path) == path for path in (code.root, directory))
    if not (is_plain and f"{directory}/".startswith(f"{code.root}/")):
        raise InvalidInput("code: the job's directory must be its root, or lie below it.")
    return Snapshot(**code.model_dump())


def job_template(
    request: JobSubmission, launch: Launch, person: Person, budgets: BudgetTree, settings: Settings
) -> StoredJob:
    """The job, or the template of an array's tasks, with no id or time yet."""
    asked = parsed(request, "min_runtime", parse_duration)
    budget_id = payer(request.budget, person, budgets, asked)
    grace, timeout = (parsed(request, field, parse_duration) for field in ("grace", "timeout"))
    if timeout == 0:
        raise InvalidInput("timeout: it must be longer than zero. Leave it out for no limit.")
    filled = request_with_defaults(
        settings,
        budgets,
        budget_id,
        request.gpus,
        resumable=request.resumable,
        min_runtime=asked,
        grace=grace,
        time_limit=timeout,
        interactive=request.interactive,
    )
    filled = replace(
        filled,
        grace=launch.warn_before + filled.grace,
        pools=parsed(request, "pool", parse_pools) or (),
        gpu_memory_mib=parsed(request, "gpu_memory", parse_memory),
        change_pool=bool(request.change_pool),
        max_gpus=request.max_gpus if is_elastic(request) else None,
        millicpus=None if request.cpus is None else round(request.cpus * MILLI),
        memory_mib=parsed(request, "memory", parse_memory),
        priority=parse_priority(request.priority),
        timeout=timeout,
        retries=request.retries,
        after=tuple(sorted(set(request.after))),
        after_any=tuple(sorted(set(request.after_any))),
    )
    job = Job(0, person.name, 0, filled, blocked=request.hold, held=request.hold)
    return StoredJob(job, request.name or _default_name(request), launch)


def with_forecast_and_plan(
    connection: Connection,
    template: StoredJob,
    request: JobSubmission,
    person: Person,
    budgets: BudgetTree,
    settings: Settings,
    forecast: SubmissionForecast | None,
) -> StoredJob:
    if forecast:
        job = template.job.with_request(expected=round(forecast.fitting[0].p50_seconds * SECOND))
        template = replace(template, job=job, workload=forecast.features)
    if not request.block:
        return template
    return _as_block(connection, template, request, person, budgets, settings, forecast)


def tasks_of(
    request: JobSubmission, template: StoredJob, first_id: int, now: Millis
) -> list[StoredJob]:
    job, launch = replace(template.job, id=first_id, submitted_at=now), template.launch
    if (array := parsed(request, "array", parse_array)) is None:
        return [replace(template, job=job)]
    indexes, limit = array
    if len(indexes) * len(json.dumps([launch.command, launch.environment])) > _MAX_ARRAY_BYTES:
        raise InvalidInput(
            "The array's commands and variables come to over 64 MiB. Use --clean-env."
        )
    job = replace(job.with_request(array_limit=limit), array_id=first_id)
    indexed = {name: value for name, value in launch.environment.items() if INDEX in value}

    def task(job_id: int, index: int) -> StoredJob:
        def filled(text: str) -> str:
            return text.replace(INDEX, str(index))

        own = {name: filled(value) for name, value in indexed.items()}
        return StoredJob(
            replace(job, id=job_id, array_index=index),
            filled(template.name),
            replace(
                launch,
                command=list(map(filled, launch.command)),
                environment=launch.environment | own if own else launch.environment,
            ),
            workload=template.workload,
        )

    return [task(job_id, index) for job_id, index in enumerate(indexes, first_id)]


def check_dependencies(connection: Connection, job: Job) -> None:
    for name in (*job.request.after, *job.request.after_any):
        jobs.get_job(connection, name)
        if name in job.request.after and (failed := jobs.first_failure(connection, name)):
            raise dependency_failed(failed)


def accept(
    transaction: Transaction,
    request: JobSubmission,
    launch: Launch,
    person: Person,
    unique_key: str | None,
    token_digest: str | None,
    max_jobs: int,
    forecast: SubmissionForecast | None,
) -> StoredJob:
    """Return the new job, an array's first task, or the job that this key made before."""
    scheduler, new_jobs = transaction.scheduler, transaction.new_jobs
    digest = _digest(request)
    if unique_key and (earlier := new_jobs.receipt(person.name, unique_key)):
        made = jobs.get_job(transaction.connection, earlier.job_id)
        # To say what the job already is, is to ask for nothing else.
        redundant = ["resumable"] if request.resumable == made.job.request.resumable else []
        if earlier.request_digest not in (digest, _digest(request, *redundant)):
            raise Conflict(
                f"That idempotency key made job {earlier.job_id} from a different request. "
                "Use a new key for a new job."
            )
        return made
    template = job_template(request, launch, person, scheduler.budgets, scheduler.settings)
    if request.block or forecast:
        rules = (scheduler.budgets, scheduler.settings)
        template = with_forecast_and_plan(
            transaction.connection, template, request, person, *rules, forecast
        )
    if request.after or request.after_any:
        check_dependencies(transaction.connection, template.job)
    tasks = tasks_of(request, template, new_jobs.next_id, transaction.now)
    require_room(scheduler, person, len(tasks), max_jobs)
    if launch.snapshot:
        snapshots.use(transaction.connection, person.name, launch, transaction.now)
    # The tasks are alike, so only the first can be refused.
    for task in tasks:
        scheduler.submit(task.job)
    new_jobs.add(tasks, unique_key, digest, token_digest)
    return tasks[0]


def require_room(scheduler: Scheduler, person: Person, new_jobs: int, max_jobs: int) -> None:
    if scheduler.count_jobs_of(person.name) + new_jobs > max_jobs:
        raise Conflict(
            f"One person may have {max_jobs:,} jobs waiting or running (--max-jobs-per-person). "
            "Wait for some to end, or cancel some."
        )


def _digest(request: JobSubmission, *left_out: str) -> str:
    """A retry from another shell may have other variables and files, and is the same request."""
    ignored = {"environment", "raw_environment", "umask", *left_out}
    ignored |= {"server_url", "set_variables", "code", "watched"}
    fields = request.model_dump(exclude=ignored, exclude_defaults=True)
    return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()


def payer(
    path: str | None, person: Person, budgets: BudgetTree, asked: Millis | None
) -> int | None:
    if path is not None:
        leaf = budgets.leaf(path)
        require_member(person, budgets, leaf.id)
        return leaf.id
    if len(choices := own_budgets(person, budgets)) == 1:
        return choices[0]
    if asked == 0 or (not choices and asked is None):
        return None
    if choices:
        paths = abridge(map(budgets.path, choices))
        raise InvalidInput(f"Say who pays with --budget. Choose from: {paths}.")
    raise Forbidden(
        f"{person.name} is in no budget, so cannot have a minimum runtime. "
        "Ask a manager, or run unfunded with --min-runtime 0."
    )


def own_budgets(person: Person, budgets: BudgetTree) -> list[int]:
    """An admin may spend anything, but by default spends what they are a member of."""
    leaves = [leaf.id for leaf in budgets.leaves()]
    joined = [leaf for leaf in leaves if budgets.may_spend(person.name, leaf)]
    return joined or (leaves if person.admin else [])


def _default_name(request: JobSubmission) -> str:
    """Everybody sees the name, so it takes nothing that could be an option or its value."""
    if request.interactive:
        return "shell"
    program, *arguments = request.command[:4]
    scripts = (word for word in arguments if _SCRIPT.fullmatch(word))
    word = program if _SCRIPT.fullmatch(program) else next(scripts, program)
    return printable(os.path.basename(re.split(r"[\s=]", word.strip())[0]))[:100] or "job"


def require_payer(budget_id: int | None) -> int:
    if budget_id is None:
        raise InvalidInput("Planned work cannot be unfunded. Say who pays with --budget.")
    return budget_id


def require_right_to_weigh(person: Person, budgets: BudgetTree, budget_id: int | None) -> None:
    require_manager(person, budgets, budget_id, "set the weight of planned work in this budget")


def _as_block(
    connection: Connection,
    template: StoredJob,
    request: JobSubmission,
    person: Person,
    budgets: BudgetTree,
    settings: Settings,
    forecast: SubmissionForecast | None,
) -> StoredJob:
    for name in ("min_runtime", "cpus", "memory", "interactive"):
        if (value := getattr(request, name)) is not None and value is not False:
            raise InvalidInput(f"{name}: a block cannot have this. Leave it out.")
    budget_id = require_payer(template.job.request.budget_id)
    if request.weight is not None:
        require_right_to_weigh(person, budgets, budget_id)
    work = parsed(request, "work", parse_duration)
    if work == 0:
        raise InvalidInput("work: it must be more than zero.")
    planned = Planned(
        request.weight or DEFAULT_WEIGHT,
        forecast.fitting[0].gpus if forecast else request.gpus,
        request.max_gpus or request.gpus,
        work or (forecast and forecast.work) or _work_last_time(connection, template),
        guessed=not (work or forecast),
    )
    if not planned.widths:
        raise InvalidInput(
            "gpus: a block runs on a power of two of GPUs (1, 2, 4, 8...), and none is from "
            f"{planned.min_gpus} to {planned.max_gpus}."
        )
    job = template.job.with_request(resumable=bool(request.resumable))
    return replace(template, job=as_block(job, planned, budgets, settings))


def _work_last_time(connection: Connection, template: StoredJob) -> Millis:
    earlier = jobs.latest_successes(connection, template.job.owner, template.name, _EARLIER_JOBS)
    if not earlier:
        raise InvalidInput(
            "work: say how long it would take on one GPU, as in --work 40h, or give --forecast. "
            f"No job of yours named '{template.name}' has succeeded yet, to judge by."
        )
    return round(_MARGIN * max(job.size * job.ran_for for job in earlier))
