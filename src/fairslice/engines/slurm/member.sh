# Runs on each node of a job from `fairslice submit`, after notice.sh and the job's own lines.

warn() { [ -z "$warning" ] || warn_programs "$warning" "$child"; }
stop_steps() { kill -TERM "${sruns[@]}"; }
# Slurm signals every process of a step.
pass_on() { :; }

(trap - INT QUIT; launch "$@") &
child=$!
supervise "$lead_time" "$grace"
[ "$SLURM_NNODES" != 1 ] || exit $status

# A member that fails ends the others. One that leaves to resume must let them finish saving.
if [ $status = 75 ]; then
  echo "fairslice: run me again" >>"$FAIRSLICE_FINISHED_FILE" || exit 75
elif [ -z "$had_notice" ] && [ ! -e "$FAIRSLICE_NOTICE_FILE" ]; then
  exit $status
elif [ $status != 0 ] && last_mark_is finished; then
  echo "fairslice: failed" >>"$FAIRSLICE_FINISHED_FILE"
fi
