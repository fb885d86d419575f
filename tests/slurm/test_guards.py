"""An ordinary user cannot jump the queue."""

from tests.support import slurm
from tests.support.slurm import becomes, eventually, let_slurm_schedule, ours, reaches, sbatch

CHANGES = [
    "Nice=5",
    "ReqNodeList=n4",
    "ReqNodeList=",
    "StartTime=now",
    "TimeMin=400",
    "Requeue=0",
    "NumNodes=1",
    "Gres=gpu:1",
    "Name=renamed",
    "Comment=mine",
    "TimeLimit=450",
    "Dependency=",
]


def capped(on_slurm):
    """Victor's budget may hold one GPU, so his second job waits beside 31 idle ones."""
    server = on_slurm(shares=("50, max_gpus: 1", 50))
    first = sbatch("victor", "--gpus=1")
    reaches(first, "RUNNING")
    return server, first


def test_release_and_update_do_not_start_a_job(on_slurm):
    server, _ = capped(on_slurm)
    job = sbatch("victor", "--gres=gpu:1 --time=500")
    slurm.explanation(job)
    for words in (["release", job], ["hold", job], ["release", job], ["top", job]):
        slurm.attempt("scontrol", *words, user="victor")
        eventually(lambda: slurm.field(job, "PriorityLong") == "0")
        assert slurm.state(job) == "PENDING"
    slurm.attempt("scontrol", "update", f"JobId={job}", "Priority=100", user="victor")
    for change in CHANGES:
        slurm.run("scontrol", "update", f"JobId={job}", change, user="victor")
    forged = ("scontrol", "update", f"JobId={job}", "AdminComment=fairslice;own=1")
    assert "denied" in slurm.attempt(*forged, user="victor").stderr
    let_slurm_schedule(server)
    assert (slurm.state(job), slurm.field(job, "PriorityLong")) == ("PENDING", "0")
    assert ours(server, job).runs == []


def test_a_job_that_is_moved_in_or_given_gpus_later_waits_its_turn(on_slurm):
    server, first = capped(on_slurm)
    reaches(sbatch("sam", "-p other --exclusive"), "RUNNING")
    elsewhere, plain = sbatch("victor", "-p other --gpus=1", "true"), sbatch("victor", "-H", "true")
    for job, change in ((elsewhere, "Partition=gpu"), (plain, "Gres=gpu:1")):
        slurm.run("scontrol", "update", f"JobId={job}", change, user="victor")
        slurm.attempt("scontrol", "release", job, user="victor")
        becomes(server, job, "waiting")
    let_slurm_schedule(server)
    assert [slurm.state(job) for job in (elsewhere, plain)] == ["PENDING"] * 2
    slurm.run("scancel", first)
    for job in (elsewhere, plain):
        becomes(server, job, "succeeded")


def test_a_heterogeneous_job_with_gpus_is_refused(on_slurm):
    on_slurm()
    both = ["sbatch", "--gpus=1", ":", "--gpus=1", "--wrap=true"]
    assert "heterogeneous" in slurm.attempt(*both, user="victor").stderr


def test_a_job_that_its_owner_requeues_waits_its_turn_again(on_slurm):
    server, first = capped(on_slurm)
    second = sbatch("victor", "--gpus=1")
    becomes(server, second, "waiting")
    # It cannot resume, so after the requeue it is another job to fairslice.
    before = ours(server, first).id
    slurm.attempt("scontrol", "release", first, user="victor")
    slurm.run("scontrol", "requeue", first, user="victor")
    slurm.attempt("scontrol", "release", first, user="victor")
    eventually(lambda: server.client.job(before).runs[0].end)
    let_slurm_schedule(server)
    # If the turn is that of the requeued job, it starts only after a pause.
    (waiting,) = {first, second} - eventually(slurm.running)
    eventually(lambda: slurm.field(waiting, "PriorityLong") == "0")
    assert slurm.state(waiting) == "PENDING"


def test_odd_names_and_comments_stay_text(on_slurm):
    server, first = capped(on_slurm)
    texts = [
        f"a|b\n{first}|RUNNING|root",
        f'x" Priority=9\nrelease {first}',
        "fairslice;min=400",
        "fairslice-1.1-0",
        "$(touch owned) `id` ; \x1b[2J <b>é",
    ]
    jobs = [
        sbatch("victor", "--gpus=1 --time=60", "true", f"-J{text}", f"--comment={text}")
        for text in texts
    ]
    let_slurm_schedule(server)
    for job, text in zip(jobs, texts, strict=True):
        found = ours(server, job)
        assert (found.state, found.owner, found.min_runtime_seconds) == ("waiting", "victor", 3600)
        assert found.name == "".join(each if each.isprintable() else " " for each in text)
        eventually(lambda job=job: "waits" in slurm.field(job, "admin_comment"))
        assert slurm.field(job, "Comment") == text
    slurm.run("scancel", first)
    for job in jobs:
        assert len(becomes(server, job, "succeeded").runs) == 1


def test_taking_a_whole_node_is_taking_its_gpus(on_slurm):
    server = on_slurm()
    blocker = sbatch("sam", "-N4 --gpus-per-node=8")
    reaches(blocker, "RUNNING")
    whole = sbatch("victor", "--exclusive", "sleep 1")
    assert becomes(server, whole, "waiting").gpus == 8
    slurm.attempt("scontrol", "release", whole, user="victor")
    eventually(lambda: slurm.field(whole, "PriorityLong") == "0")
    assert slurm.state(whole) == "PENDING"
    moved, cpu_only = (
        sbatch("victor", f"-p other -H {flag}", "sleep 1") for flag in ("--exclusive", "")
    )
    for job in (moved, cpu_only):
        slurm.run("scontrol", "update", f"JobId={job}", "Partition=gpu", user="victor")
        slurm.run("scontrol", "release", job, user="victor")
    assert becomes(server, moved, "waiting").gpus == 8
    reaches(cpu_only, "COMPLETED")
    slurm.run("scancel", blocker)
    slurm.assert_accounts_agree(server, blocker, whole, moved)
