# Runs on each node of a job from `fairslice submit`, after notice.sh and the job's own lines.

warn() { [ -z "$warning" ] || warn_programs "$warning" "$child"; }
stop_steps() { kill -TERM "${sruns[@]}"; }
# Slurm signals every process of a step.
pass_on() { :; }

# Without proctrack/cgroup, Slurm loses a process whose parent has died, and gives its GPUs away.
kill_leftovers() {
  local pid
  for pid in $(grep -lszx "SLURM_JOB_ID=$SLURM_JOB_ID" /proc/[0-9]*/environ | cut -d/ -f3); do
    has_variable "$pid" FAIRSLICE_JOB_ID= && has_variable "$pid" "SLURM_STEP_ID=$SLURM_STEP_ID$" &&
      has_variable "$pid" "SLURMD_NODENAME=$SLURMD_NODENAME$" && kill_all "$pid"
  done
}

(trap - INT QUIT; launch "$@") &
child=$!
supervise "$lead_time" "$grace"
kill_leftovers 2>/dev/null
[ "$SLURM_NNODES" != 1 ] || exit $status

# A member that fails ends the others. One that leaves to resume must let them finish saving.
if [ $status = 75 ]; then
  echo "fairslice: run me again" >>"$FAIRSLICE_FINISHED_FILE" || exit 75
elif [ -z "$had_notice" ] && [ ! -e "$FAIRSLICE_NOTICE_FILE" ]; then
  exit $status
elif [ $status != 0 ] && last_mark_is finished; then
  echo "fairslice: failed" >>"$FAIRSLICE_FINISHED_FILE"
fi
