"""Keeps the stored totals of usage up to the last hour."""

from fairslice.clock import wall_clock
from fairslice.server.context import LeaderServices
from fairslice.store import usage_totals

_PAUSE_SECONDS = 60


def sum_periodically(server: LeaderServices) -> float:
    """Returns the seconds until the next time. A long history is summed a week at a time."""
    with server.database.reading() as connection:
        if not usage_totals.is_behind(connection, wall_clock()):
            return _PAUSE_SECONDS
    until = server.loop.change(lambda each: usage_totals.begin_summing(each.connection, each.now))
    made = server.workers.run(usage_totals.sum_next_rows, until)
    server.loop.change(lambda each: usage_totals.add_rows(each.connection, made))
    return 0 if made else _PAUSE_SECONDS
