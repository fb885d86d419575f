import pytest

from fairslice.web.logs import as_shown


@pytest.mark.parametrize(
    ("written", "shown"),
    [
        (b"\x1b[1mloss\x1b(B\x1b[m 0.5\n", "loss 0.5"),
        (b"see \x1b]8;;https://example.org\x1b\\the run\x1b]8;;\x1b\\.", "see the run."),
        (b"1/9 [>..]" + b"\b" * 9 + b"9/9 [===]\r\nnext", "9/9 [===]\nnext"),
        (b"a 1%\nb 1%\x1b[A\ra 2%\n\rb 9%", "a 2%\nb 9%"),
        ("損失\t1 \N{FULL BLOCK}".encode() + b" \xff", "損失    1 \N{FULL BLOCK} \ufffd"),
    ],
    ids=["tput sgr0", "a link", "backspaces", "two bars", "wide and broken characters"],
)
def test_a_log_looks_as_it_would_in_a_terminal(written, shown):
    assert as_shown(written) == shown


def test_a_progress_bar_pushes_no_line_out():
    bar = b"".join(b"\r%6d/50000 [#####     ]" % step for step in range(50_001))
    assert as_shown(b"loading\n" + bar) == "loading\n 50000/50000 [#####     ]"


def test_nor_does_a_bar_below_another():
    inner = b"".join(b"\n\rbatch %5d\x1b[A" % step for step in range(9000))
    assert as_shown(b"loading\n\repoch 1" + inner) == "loading\nepoch 1\nbatch  8999"


def test_a_long_log_shows_its_end_from_the_start_of_a_line():
    first, second, *_, last = as_shown(b"".join(b"step %d\n" % n for n in range(9999))).split("\n")
    assert (first, second[:5], last) == ("…", "step ", "step 9998")
