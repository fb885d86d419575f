"""The background task that keeps the stored totals of usage up to date, and closes months."""

from fairslice.clock import wall_clock
from fairslice.server.budgets.statements import close_due_month
from fairslice.server.context import LeaderServices
from fairslice.store import usage_totals

_PAUSE_SECONDS = 60


def keep_books(server: LeaderServices) -> float:
    """Returns the seconds until the next time. A long history is caught up with in steps."""
    return 0 if _sum_next_week(server) or close_due_month(server) else _PAUSE_SECONDS


def _sum_next_week(server: LeaderServices) -> bool:
    with server.database.reading() as connection:
        if not usage_totals.is_behind(connection, wall_clock()):
            return False
    until = server.loop.change(lambda each: usage_totals.begin_summing(each.connection, each.now))
    made = server.workers.reports.run(usage_totals.sum_next_rows, until)
    return server.loop.change(lambda each: usage_totals.add_rows(each.connection, made))
