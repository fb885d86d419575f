# The batch script of a job from `fairslice submit`, after lines that set its variables.
# It keeps the first and the newest output, in the files that execution/logs.py reads.

write_log() {
  trap '' TERM
  umask 077
  cd "$logs" && SHELL=/bin/bash segment=$segment split --bytes="$segment" -d -a 12 --filter='
    n=$((10#${FILE#x}))
    ((n < 8)) || rm -f $(((n - 7) * segment)).log
    cat >>$((n * segment)).log || cat >/dev/null'
  cat >/dev/null  # A full disk costs output, never the job.
}

# PORT...: the first that no socket on this node has. No other run here has the same list.
free_port() {
  local port
  for port; do
    grep -qs "^ *[0-9]*: [0-9A-F]*:$(printf %04X "$port") " /proc/net/tcp /proc/net/tcp6 || break
  done
  echo "$port"
}

# Just after slurmctld has restarted, Slurm 22.05 can start a job without its GPUs.
if [ -n "$SLURM_GPUS_PER_NODE" ] && [ -z "$SLURM_GPUS_ON_NODE" ] && ! srun --quiet true; then
  echo "fairslice: no GPUs" >>"${member%.sh}.finished"
  exit 1
fi

trap : TERM
ports=("$(free_port $rendezvous_ports)" "$(free_port $replica_ports)")
srun --quiet --kill-on-bad-exit=1 /bin/bash "$member" "${ports[@]}" 2>&1 | write_log
exit "${PIPESTATUS[0]}"
