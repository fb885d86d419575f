"""For training code that runs under fairslice. It needs only Python 3.9.

from fairslice import training

training.catch_notice()
state = load(training.checkpoint_dir())
while not finished(state):
    step(state)
    if training.notice_given():
        save(state, training.checkpoint_dir())
        training.exit_to_resume()
training.mark_finished()
"""

from __future__ import annotations

import atexit
import os
import signal
import sys
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

__all__ = [
    "catch_notice",
    "checkpoint_dir",
    "exit_to_resume",
    "mark_finished",
    "notice_given",
    "run_number",
]

FINISHED_MARK = "fairslice: finished"
RESUME_MARK = "fairslice: run me again"
_STARTED_MARK = "fairslice: started"
_TERMINATION_LOG = "/dev/termination-log"
_EXIT_RUN_AGAIN = 75

_caught = False
_signalled = False


def catch_notice() -> None:
    """Make SIGTERM set the flag that `notice_given` reads, and no longer end the process."""
    global _caught
    previous = signal.getsignal(signal.SIGTERM)

    def on_notice(number: int, frame: object) -> None:
        global _signalled
        _signalled = True
        if callable(previous):
            previous(number, frame)  # type: ignore[arg-type]

    if not _caught:
        signal.signal(signal.SIGTERM, on_notice)
        _caught = True
        _withdraw_earlier_mark()


def notice_given() -> bool:
    """Whether it is time to save and exit. It works in child processes and threads too."""
    if not _caught:
        # Only the main thread can catch signals. For the others, the file tells.
        with suppress(ValueError):
            catch_notice()
    return _signalled or os.path.exists(os.environ.get("FAIRSLICE_NOTICE_FILE", ""))


def exit_to_resume() -> NoReturn:
    """Exit with 75, "saved, run me again". A command that follows `&&` does not run."""
    # torchrun and a pipe into `tee` both hide the exit code.
    _append_mark(RESUME_MARK)
    sys.exit(_EXIT_RUN_AGAIN)


def mark_finished() -> None:
    """Say that the work is done, so that a job which then exits with 0 is not run again.

    This matters only to a job that has had notice. Outside fairslice it does nothing.
    """
    _append_mark(FINISHED_MARK)
    if _finished_file():
        # Python drops its handlers before it frees large objects, and a notice would then kill it.
        atexit.register(signal.signal, signal.SIGTERM, signal.SIG_IGN)


def checkpoint_dir(default: str | os.PathLike[str] = "checkpoints") -> Path:
    """The folder that every run of this job shares, or `default` outside fairslice."""
    folder = Path(os.environ.get("FAIRSLICE_CHECKPOINT_DIR") or default)
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def run_number() -> int:
    """1 for the first run, and outside fairslice."""
    return int(os.environ.get("FAIRSLICE_RUN", "1"))


def _finished_file() -> str:
    """A pod from its owner's manifest has no variables of ours, but the kubelet reports its log."""
    log = _TERMINATION_LOG if os.path.exists(_TERMINATION_LOG) else ""
    return os.environ.get("FAIRSLICE_FINISHED_FILE") or log


def _append_mark(mark: str) -> None:
    """Ranks write at once, and the last line counts. A failed write must not fail the job."""
    with suppress(OSError), open(_finished_file(), "a", encoding="utf-8") as file:
        file.write(f"{mark}\n")


def _withdraw_earlier_mark() -> None:
    """In `pretrain && finetune`, the first program's word does not count for the second."""
    with suppress(OSError):
        said = Path(_finished_file()).read_text(errors="replace").strip()
        if said.endswith((FINISHED_MARK, RESUME_MARK)):
            _append_mark(_STARTED_MARK)
