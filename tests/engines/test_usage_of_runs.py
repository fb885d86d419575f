"""What the local engine measures of a run: its memory, and its use of its GPUs."""

import subprocess
import sys

from fairslice.engines.local.gpu_use import GpuUse
from fairslice.engines.local.machine import LocalMachine
from fairslice.engines.local.nvml import NvmlGpus
from fairslice.execution.events import RunEnded
from fairslice.execution.gpu_history import MAX_INTERVALS, GpuHistory, Readings
from fairslice.execution.job_files import JobFolders
from fairslice.execution.run_states import Ending
from fairslice.model.runs import RunKey, RunUsage
from fairslice.model.units import DAY, HOUR, MINUTE

THREE_PROCESSES = """
import os
from fairslice.engines.local.processes import PeakMemory
read, write = os.pipe()
leave, stay = os.pipe()
if os.fork() == 0:
    shared = b"x" * (60 << 20)
    os.fork() and os.fork()
    own = b"y" * (40 << 20)
    os.close(stay), os.write(write, b"."), os.read(leave, 1), os._exit(0)
for _ in range(3):
    os.read(read, 1)
memory = PeakMemory()
memory.sample()
print(memory.mib)
"""


def test_memory_is_added_up_over_processes_and_what_they_share_counts_once():
    mib = int(subprocess.check_output([sys.executable, "-c", THREE_PROCESSES]))
    assert 60 + 3 * 40 <= mib < 3 * (60 + 40) - 30


def test_gpu_use_is_the_mean_over_a_runs_gpus_and_its_memory_that_of_the_fullest(
    set_gpus, tmp_path
):
    idle, key = {"name": "NVIDIA L4"}, RunKey(1, 1)
    set_gpus(idle | {"busy": 80, "pids": [1, 2], "mib": 3000}, idle | {"pids": [3]}, idle)
    machine = LocalMachine("host", NvmlGpus(), {})
    use = GpuUse(machine, JobFolders(tmp_path))
    use.sample([(key, ["GPU-0", "GPU-1"], [])], DAY)
    use = GpuUse(machine, JobFolders(tmp_path))  # As after a restart.
    set_gpus(idle | {"busy": 40}, idle, idle | {"busy": 100})
    machine.monitor.refresh_fully()
    use.sample([(key, ["GPU-0", "GPU-1"], [])], DAY + MINUTE)
    machine.monitor.close()
    ended = use.added_to(RunEnded(key, Ending(0, usage=RunUsage(500))))
    assert ended.ending.usage == RunUsage(500, 30, 6000)
    assert use.saved(key).intervals == {0: Readings(2, 80, 6000), 12: Readings(2, 40, 0)}


def test_a_long_history_keeps_its_size_its_mean_its_peak_and_its_gaps():
    history = GpuHistory(0, 1000)
    for hour in (*range(24 * 10), *range(24 * 20, 24 * 30)):
        history.add(hour * HOUR, Readings(1, 100 * (hour < 24 * 10), 900 if hour == 77 else 10))
    assert MAX_INTERVALS / 2 < max(history.intervals) < MAX_INTERVALS
    assert (history.total.percent, history.total.peak_memory_mib) == (50, 900)
    assert history.intervals[77 * HOUR // history.step].peak_memory_mib == 900
    assert 15 * DAY // history.step not in history.intervals
