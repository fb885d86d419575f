from contextlib import closing

from fairslice.store.database import Database
from tests.support.history import check_totals_against_runs


def test_any_range_equals_the_plain_sum_over_runs(postgres):
    with closing(Database(postgres.new_database())) as database:
        check_totals_against_runs(database, seed=2)
