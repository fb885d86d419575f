"""Which values given with --env are kept after a job has ended."""

import pytest

from fairslice.model.launch import Launch
from fairslice.store.kept_variables import row_of

LONG = 500_000


@pytest.mark.parametrize(
    ("value", "is_kept"),
    [
        ("https://example.org/a", True),
        ("url=postgresql://ada:pw@host/db", False),
        ("a/" + "x" * 19 + "7", False),
        ("x" * 18 + "7", True),
        ("three small words", False),
        # These would hold the control loop for hours if the search started again at each letter.
        pytest.param("x" * LONG, True, id="letters"),
        pytest.param("://" * LONG, True, id="schemes"),
    ],
)
def test_a_value_that_may_be_secret_is_not_kept(value, is_kept):
    launch = Launch(["true"], "/", "ada", environment={"A": value}, set_variables=["A"])
    assert (row_of(1, launch)["variables"]["given"]["A"] is not None) == is_kept
