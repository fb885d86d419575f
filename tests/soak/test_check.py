"""The soak's check passes a sound record, and finds each thing that is then made wrong in it."""

import subprocess
import sys
from datetime import UTC, datetime

import pytest

from benchmarks.soak import check

BOOT = 1_700_000_000_000
GRACE = 1


def stamp(seconds):
    return seconds and datetime.fromtimestamp(BOOT / 1000 + seconds, UTC).isoformat()


def ms(seconds):
    return BOOT + round(seconds * 1000)


class Record:
    """One node of 4 GPUs. Times are seconds since it booted."""

    def __init__(self):
        self.submissions, self.jobs, self.runs, self.journals = {}, {}, {}, {}
        self.faults, self.charges, self.accounted, self.error = [], [], None, 0
        self.add(1, "succeeded", gpus=2, timeout=300)
        self.run(1, 1, start=1, end=9, devices="0,1")
        self.add(2, "succeeded", gpus=2, resumable=True, min_runtime=3)
        self.run(2, 1, start=1, notice=5, end=6, devices="2,3", code=None)
        self.run(2, 2, start=10, end=12, devices="0,1")
        self.add(3, "failed", gpus=1, timeout=300, retries=1)
        self.run(3, 1, start=6, end=7, devices="2", code=None)
        self.faults.append({"kind": "supervisor killed", "hit": "3-1"})
        self.run(3, 2, start=8, end=9, devices="2", code=3)
        self.add(4, "cancelled", gpus=1, timeout=300, after=[1])
        self.run(4, 1, start=10, notice=11, end=11.5, devices="3", code=143)
        self.submissions[4] |= {"cancel_sent": ms(10.9), "cancel_answered": ms(11.1)}
        self.add(5, "succeeded", gpus=1, min_runtime=0)
        self.run(5, 1, start=13, end=14, devices="0")

    def add(self, job, state, **options):
        submission = {"key": f"s{job}", "id": job, "tasks": 1, "budget": "vision", "sent": BOOT}
        self.submissions[job] = submission | {"options": options}
        self.jobs[job] = {"id": job, "name": f"s{job}", "array_index": None, "state": state}
        self.jobs[job] |= {"ended": stamp(11.5), "grace_seconds": GRACE}

    def run(self, job, number, start, end, devices, notice=None, code=0):
        options, gpus = self.submissions[job]["options"], len(devices.split(","))
        protection = options.get("min_runtime", options.get("timeout"))
        self.runs[job, number] = {
            "number": number,
            "start": start,
            "notice": notice,
            "end": end,
            "cause": "exited",
            "protected_until": start + protection,
            "protection_seconds": protection,
            "nodes": {"n1": gpus},
        }
        promised = stamp(start + protection)
        self.journals[job, number] = [
            f"{start + 0.1} start s{job}.0 {job} {number} 0 1 {gpus} {promised} - {devices}",
            *([f"{notice + 0.1} notice"] if notice else []),
            f"{end - 0.1} alive" if code is None else f"{end - 0.1} exit {code}",
        ]

    def reword(self, run, old, new):
        text = "\n".join(self.journals[run])
        assert old in text
        self.journals[run] = text.replace(old, new).split("\n")

    def findings(self):
        """The server's sums always agree with its runs, but for `error`."""
        used, times = {True: self.error, False: 0}, ("start", "notice", "end", "protected_until")
        used[True] += sum(each["gpu_ms"] for each in self.charges)
        jobs = {job: each | {"runs": []} for job, each in self.jobs.items()}
        for (job, _), run in self.runs.items():
            if job in jobs:
                jobs[job]["runs"].append(run | {name: stamp(run[name]) for name in times})
                used[job != 5] += run["nodes"]["n1"] * (ms(run["end"]) - ms(run["start"]))
        seconds = {"used_gpu_seconds": used[True] / 1e3, "unfunded_gpu_seconds": used[False] / 1e3}
        hours = {"funded": round(used[True] / 3.6e6, 6), "unfunded": round(used[False] / 3.6e6, 6)}
        lives = {
            f"{job}-{number}": [float(lines[n].split()[0]) for n in (0, -1)]
            for (job, number, *_), lines in self.journals.items()
        }
        records = {
            "boot_times": [BOOT],
            "rounding_ms": 0,
            "kill_wait_ms": 0,
            "names_devices": True,
            "gpus_per_node": 4,
            "submissions": list(self.submissions.values()),
            "jobs": list(jobs.values()),
            "faults": self.faults,
            "charges": self.charges,
            "accounted": self.accounted,
            "budgets": [{"path": "vision"} | seconds],
            "usage": [{"budget": "vision"} | hours],
            "looks": [
                [ms(t), ms(t), [run for run, (first, last) in lives.items() if first <= t <= last]]
                for t in range(20)
            ],
        }
        found = check.findings(check.Soak(records, map("\n".join, self.journals.values())))
        return {name: " ".join(each) for name, each in found.items() if each}


def with_accounts(record, **wrong):
    record.accounted = {
        f"{job}-{n}": (ms(run["start"]), ms(wrong.get(f"end{job}", run["end"])))
        for (job, n), run in record.runs.items()
    }


def charge(record, job, at, gpu_seconds):
    record.charges.append({"job_id": job, "at": ms(at), "gpu_ms": gpu_seconds * 1000})


def test_a_sound_record_passes():
    record = Record()
    assert record.findings() == {}
    with_accounts(record)
    charge(record, 3, at=5, gpu_seconds=2 * (GRACE + 120))
    charge(record, 4, at=11, gpu_seconds=4)
    assert record.findings() == {}


DOCTORED = {
    "lost": [
        ("Job 5 was accepted", lambda r: r.jobs.pop(5)),
        ("Job 5 is waiting", lambda r: r.jobs[5].update(state="waiting", ended=None)),
        ("Job 1 is failed", lambda r: r.jobs[1].update(state="failed")),
        ("Job 1 is cancelled", lambda r: r.jobs[1].update(state="cancelled")),
        ("Job 1 is preempted", lambda r: r.jobs[1].update(state="preempted")),
        ("Job 1 is succeeded", lambda r: r.reword((1, 1), "exit 0", "alive")),
        ("Job 5 is succeeded", lambda r: r.journals.pop((5, 1))),
        ("Job 3 is failed", lambda r: r.submissions[3]["options"].update(retries=2)),
        ("Job 2 went on", lambda r: r.submissions[2].update(cancel_answered=ms(7))),
        ("4-1 did not wait", lambda r: r.submissions[4]["options"].update(after=[2])),
        ("was refused", lambda r: r.submissions[5].update(id=None, refusal="No.")),
    ],
    "run twice": [
        ("started 2 times", lambda r: r.journals.update({(1, 1, "again"): r.journals[1, 1]})),
        ("became 2 jobs", lambda r: r.jobs[5].update(name="s1")),
        ("nobody submitted", lambda r: r.jobs[5].update(name="other")),
        ("no record of it", lambda r: r.runs.pop((2, 1))),
        ("Job 1 ran again", lambda r: r.run(1, 2, start=15, end=16, devices="0,1")),
        ("Job 2 ran again", lambda r: r.run(2, 3, start=15, end=16, devices="0,1")),
        ("Job 2 ran again", lambda r: r.submissions[2]["options"].update(resumable=False)),
        ("Job 3 ran again", lambda r: r.submissions[3]["options"].update(retries=0)),
        ("at the same time", lambda r: r.reword((2, 1), "5.9 alive", "10.2 alive")),
    ],
    "booked twice": [
        ("both had GPU 1", lambda r: r.reword((3, 2), "- 2", "- 1")),
        ("both had GPU 2", lambda r: r.reword((2, 1), "5.9 alive", "6.11 alive")),
        ("By the journals", lambda r: r.reword((3, 2), "0 1 1 ", "0 1 3 ")),
        ("By the server's runs", lambda r: r.runs[2, 1].update(end=6.001)),
    ],
    "protection broken": [
        ("2-1 was stopped 1 ms before", lambda r: r.runs[2, 1].update(notice=3.999)),
        ("2-1 was stopped 89 ms before", lambda r: r.reword((2, 1), "5.1 notice", "3.9 notice")),
        ("4-1 was stopped", lambda r: r.submissions[4].pop("cancel_sent")),
        ("4-1 was stopped", lambda r: r.submissions[4].update(cancel_sent=ms(11.2))),
        ("no record of a notice", lambda r: r.faults.clear()),
        ("within its grace", lambda r: r.runs[2, 1].update(notice=5.05)),
    ],
    "usage wrong": [
        ("Budget vision shows", lambda r: setattr(r, "error", 1)),
        ("The usage report", lambda r: setattr(r, "error", 4)),
        ("after its charge ends", lambda r: r.runs[5, 1].update(end=13.89)),
        ("before its charge begins", lambda r: r.runs[5, 1].update(start=13.2)),
        ("from the moment", lambda r: r.runs[5, 1].update(start=12.999)),
        ("seen to be gone", lambda r: r.runs[5, 1].update(end=14.001)),
        ("had other GPUs", lambda r: r.runs[5, 1].update(nodes={"n1": 2})),
        ("another protection", lambda r: r.runs[1, 1].update(protection_seconds=299)),
        ("neither ran nor was stopped", lambda r: r.journals.pop((3, 2))),
        ("sacct has", lambda r: with_accounts(r, end1=8)),
        ("for nothing that happened", lambda r: charge(r, 1, at=5, gpu_seconds=7)),
        ("for nothing that happened", lambda r: charge(r, 4, at=11, gpu_seconds=12)),
    ],
}


@pytest.mark.parametrize(
    ("kind", "words", "doctor"),
    [(kind, *case) for kind, cases in DOCTORED.items() for case in cases],
)
def test_it_finds(kind, words, doctor):
    doctor(record := Record())
    assert words in record.findings().get(kind, "")


def test_it_runs_with_the_standard_library_alone():
    imports = f"import runpy; runpy.run_path({check.__file__!r})"
    subprocess.run([sys.executable, "-I", "-S", "-c", imports], check=True)
