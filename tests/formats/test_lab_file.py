import pytest

from fairslice.formats.lab_file import read_lab, read_lab_edit, write_lab
from fairslice.model.errors import InvalidInput
from fairslice.model.settings import Settings
from fairslice.model.units import HOUR, format_duration, parse_duration, parse_memory

CLEAN = """\
pools:
  h100: {nodes: 2, gpus_per_node: 8}
scheduling:
  half_life: 3.5d
  max_min_runtime: 36h
budgets:
  no:
    share: 35.5
    members: [zoë, 007]
    budgets:
      evals: {share: 100, max_gpus: 4}
"""


def read(tmp_path, content):
    file = tmp_path / "lab.yaml"
    file.write_bytes(content if isinstance(content, bytes) else content.encode())
    lab = read_lab(file)
    return lab.settings, list(lab.budgets), lab.nodes


def test_names_stay_text(tmp_path):
    settings, (top, leaf), nodes = read(tmp_path, CLEAN)
    assert (top.name, top.share, top.members) == ("no", 35.5, ("zoë", "007"))
    assert (leaf.parent_id, leaf.max_gpus) == (top.id, 4)
    assert (settings.half_life, len(nodes)) == (84 * HOUR, 2)


@pytest.mark.parametrize(
    "messy",
    [
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.encode("cp1252"),
        CLEAN.replace("35.5", "35,5 %"),
        CLEAN.replace("35.5", '"35.5%"').replace("3.5d", "3,5d"),
        CLEAN.replace("36h", "1-12:00:00"),
        CLEAN.replace("half_life", "Half-Life").replace("budgets", "BUDGETS"),
        CLEAN.replace("[zoë, 007]", "zoë, 007"),
        CLEAN.replace("{share: 100,", "{<<: {share: 100},"),
        "---\n# a comment\n" + CLEAN + "\n\n",
    ],
)
def test_a_messy_file_reads_as_the_clean_one(tmp_path, messy):
    assert read(tmp_path, messy) == read(tmp_path, CLEAN)


BOMB = "a: &a [x,x,x,x,x,x,x,x]\n" + "".join(
    f"{new}: &{new} [{', '.join([f'*{old}'] * 8)}]\n"
    for old, new in zip("abcdefgh", "bcdefghi", strict=True)
)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace("half_life", "halflive"), r"line 4: .*Did you mean 'half_life'\?"),
        (CLEAN.replace("share: 100", "shares: 100"), r"line 11: .*Did you mean 'share'\?"),
        (CLEAN.replace("35.5", "135"), "line 8: budgets.no.share: '135' is not a percentage"),
        (CLEAN + "  more: {share: 65}\n", "the shares add up to 100.5"),
        (CLEAN + "  no: {share: 1}\n", "already given on line 7"),
        (CLEAN + "  a/b: {share: 1}\n", "cannot hold '/'"),
        (CLEAN + "  bare: 10\n", "needs a share"),
        (CLEAN.replace("36h", "-1h"), "not a duration"),
        (CLEAN.replace("nodes: 2", "nodes: 2.5"), "not a whole number"),
        (CLEAN.replace("  half", "\thalf"), "line 4: .*spaces, not tabs"),
        ("scheduling: {default_min_runtime: 9h}", "above max_min_runtime"),
        ("# nothing\n", "is empty"),
        ("- a list", "expected a section"),
        ("[" * 50 + "]" * 50, "nested deeper than the limit"),
        ("[" * 100_000, "nest"),
        ("budgets: &a {x: {share: 1, budgets: *a}}", "expands to more than the limit"),
        (BOMB, "expands to more than the limit"),
        ("#" * 3_000_000, "larger than the limit of 2 MiB"),
        (b"PK\x03\x04", "spreadsheet"),
    ],
    ids=lambda value: str(value)[-25:],
)
def test_a_bad_file_gets_its_line_and_the_cure(tmp_path, content, message):
    with pytest.raises(InvalidInput, match=message):
        read(tmp_path, content)


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("90", 90),
        ("0.25", 0.25),
        ("90s", 90),
        ("1h30m", 5400),
        ("1H 30M", 5400),
        ("3.5d", 302_400),
        ("1-12:00:00", 129_600),
        ("2-06", 194_400),
        ("01:30:00", 5400),
        ("10:30", 630),
    ],
)
def test_durations(text, seconds):
    assert parse_duration(text) == seconds * 1000
    assert parse_duration(format_duration(round(seconds * 1000))) == seconds * 1000


@pytest.mark.parametrize("text", ["", "nan", "inf", "-5", "1x", "h", "1e30", "1" * 5000 + "!"])
def test_what_is_no_duration_or_size(text):
    for parse in (parse_duration, parse_memory):
        with pytest.raises(InvalidInput):
            parse(text)


def test_prices_are_exact_and_an_edit_touches_only_the_sections_that_it_has(tmp_path):
    (file := tmp_path / "lab.yaml").write_text(
        "Statements:\n  Time zone: Asia/Kolkata\n  currency:\n"
        "  prices:\n    a: 0.1\n    b: 2,5\n    c: 1 200.000125\n    d: 0\n"
    )
    prices = {"a": "0.10", "b": "2.50", "c": "1200.000125", "d": "0.00"}
    terms = {"time_zone": "Asia/Kolkata", "currency": "", "prices": prices}
    assert read_lab_edit(file).settings == terms
    write_lab(copy := tmp_path / "copy.yaml", read_lab(file))
    assert read_lab(copy).settings == Settings(**terms)
    file.write_text("scheduling: {slice: 1h}")
    assert read_lab_edit(file).settings.keys().isdisjoint(terms)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("prices: {a: $2.50}", "Write the number alone"),
        ("prices: {a: nan}", "is not a price"),
        ("prices: {a: -1}", "a price is from 0"),
        ("prices: {a: 0.0000001}", "six decimals"),
        ("prices: {a: '1,250'}", "could mean 1250 or 1.250"),
        ("prices: {a: 2,50}", "write 2.50"),
        ("time_zone: Berlin", "is not a time zone"),
    ],
)
def test_a_bad_term_of_statements_is_refused_with_its_line(tmp_path, line, message):
    (file := tmp_path / "lab.yaml").write_text(f"statements:\n  {line}")
    with pytest.raises(InvalidInput, match=f"line 2: .*{message}"):
        read_lab(file)
