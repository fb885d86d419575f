"""What `fairslice.training` tells an engine through the finished file."""

import os
import subprocess
import sys

import pytest

from fairslice.execution.job_files import with_mark
from fairslice.execution.run_states import Ending


def run(path, calls):
    command = [sys.executable, "-c", f"from fairslice.training import *; {calls}"]
    environment = os.environ | {"FAIRSLICE_FINISHED_FILE": str(path)}
    return subprocess.run(command, env=environment, check=False).returncode


@pytest.mark.parametrize(
    ("programs", "finished", "exit_code"),
    [
        (["mark_finished()"], True, 0),
        (["exit_to_resume()"], False, 75),
        (["mark_finished()", "catch_notice()"], False, 0),
        (["exit_to_resume()", "catch_notice(); mark_finished()"], True, 0),
    ],
)
def test_the_last_program_has_the_last_word(tmp_path, programs, finished, exit_code):
    for calls in programs:
        run(tmp_path / "finished", calls)
    ending = with_mark(Ending(0, 0), (tmp_path / "finished").read_text())
    assert (ending.finished, ending.exit_code) == (finished, exit_code)


def test_a_file_that_cannot_be_written_changes_no_exit_code(tmp_path):
    path = tmp_path / "missing/finished"
    assert (run(path, "catch_notice(); mark_finished()"), run(path, "exit_to_resume()")) == (0, 75)


@pytest.mark.parametrize("begin", ["catch_notice()", "pass"])
def test_a_notice_while_python_shuts_down_does_not_undo_the_finish(tmp_path, begin):
    notice = "lambda _, kill=os.kill, pid=os.getpid(): kill(pid, 15)"
    last_object = f"import os; model = type('Model', (), {{'__del__': {notice}}})()"
    assert run(tmp_path / "finished", f"{begin}; {last_object}; mark_finished()") == 0
