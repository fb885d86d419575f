# Every job of the soak, for bash or BusyBox's sh. It starts no process, and so costs little CPU.
# Each line of its journal begins with the seconds since the machine booted.
folder=$1 task=$2.${FAIRSLICE_ARRAY_INDEX:-0} steps=$3 code=$4 steps_to_save=$5 code_after_notice=$6
trap 'noticed=1' TERM
trap '' PIPE

note() { read -r now _ </proc/uptime; echo "$now $*" >&8; }

read -r now _ </proc/uptime
exec 8>>"$folder/journal/$task.$FAIRSLICE_RUN.$NODE_RANK.$$.$now" 9<>"$folder/silence"
note start "$task" "$FAIRSLICE_JOB_ID" "$FAIRSLICE_RUN" "$NODE_RANK" "$NNODES" "$NPROC_PER_NODE" \
  "$FAIRSLICE_PROTECTED_UNTIL" "${SLURMD_NODENAME:-${NODE_NAME:--}}" "${CUDA_VISIBLE_DEVICES:--}"

step=0 stop_at=
[ ! -s "$folder/saved/$task" ] || read -r step <"$folder/saved/$task" || step=0
while :; do
  if [ -n "$noticed" ] && [ -z "$stop_at" ]; then
    note notice
    [ "$NODE_RANK" != 0 ] || echo "$step" >"$folder/saved/$task"
    stop_at=$((step + steps_to_save)) code=$code_after_notice
  fi
  [ "$step" -lt "${stop_at:-$steps}" ] || break
  read -r -t 0.1 _ <&9
  step=$((step + 1))
  note alive
  [ $((step % 10)) != 0 ] || echo "step $step"
done
note exit "$code"
exit "$code"
