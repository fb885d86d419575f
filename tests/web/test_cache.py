import threading
from types import SimpleNamespace

from fairslice.web import cache
from tests.support.server import eventually


def test_an_old_answer_is_shown_only_to_a_page_that_has_kept_asking(monkeypatch):
    now, answers, go = 0, cache.BackgroundCache(), threading.Event()
    monkeypatch.setattr(cache, "time", SimpleNamespace(monotonic=lambda: now))

    def ask(key):
        return answers.get(key, 30, lambda: go.wait() and f"at {now}", kept_seconds=30)

    go.set()
    eventually(lambda: ask("watched") and ask("left"))
    go.clear()
    now = 20
    ask("watched")
    now = 40
    assert (ask("watched"), ask("left")) == ("at 0", None)
    go.set()
    eventually(lambda: ask("left") == "at 40")
