"""What opting in would give each team, in words and as a table."""

from fairslice.model.units import MINUTE, SECOND, counted, format_duration
from fairslice.model.views import OptInView, TeamOptIn
from fairslice.reports.terminal import duration, local_time, table

HEADINGS = ("Received", "Cannot resume", "Jobs", "Mean wait", "If they resumed", "If all did")


def cells(team: TeamOptIn) -> list[str]:
    digits = 1 if team.received >= 10 or not team.received else 3
    part = f"{team.cannot_resume / team.received:.0%}" if team.received else "-"
    waits = (team.wait_seconds, team.wait_if_resumable_seconds, team.wait_if_all_resumable_seconds)
    shown = ("-" if wait is None else _length(wait) for wait in waits)
    return [f"{team.received:,.{digits}f}", part, f"{team.jobs:,}", *shown]


def verdict(view: OptInView, team: TeamOptIn) -> str:
    before, after = team.wait_seconds, team.wait_if_resumable_seconds
    if team.state == "pending":
        return "Being replayed…"
    if team.state == "all_resume":
        return "Its funded jobs can all resume"
    if before is None or after is None:
        if team.jobs < view.min_jobs:
            return f"Too little history: {counted(team.jobs, 'job')}, and it takes {view.min_jobs}"
        return f"Too little history: under {duration(view.min_history_seconds)}"
    if team.state == "unclear" or abs(before - after) < 1:
        return "No clear change"
    return f"Starts {_length(abs(before - after))} {'sooner' if after < before else 'later'}"


NOTES = (
    "Received is in GPU-hours, and the part that cannot resume leaves out services.",
    "The waits are those of the team's funded jobs until their first start, over several replays:",
    "as they were, if this team's jobs could resume, and if every team's could.",
    "A job that can resume may be stopped after its start, so it need not finish sooner.",
)


def opt_in_text(view: OptInView) -> str:
    header = [each.upper() for each in ("Team", *HEADINGS, "Opting in")]
    rows = ([team.budget, *cells(team), verdict(view, team)] for team in view.teams)
    span = f"From {local_time(view.since)} to {local_time(view.until)}."
    return "\n".join([table(header, rows, right=header[1:-1]), "", span, *NOTES])


def _length(seconds: float) -> str:
    unit = MINUTE if seconds >= 600 else SECOND
    return format_duration(round(seconds * SECOND / unit) * unit)
