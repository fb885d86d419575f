# Runs a job's program, and takes notice to it through any shells, pipes and launchers.
# Slurm's own SIGTERM goes to every process at once, so `tee` or a script would die before the save.
# It needs only bash on the node. The caller sets $child, and defines `warn` and `pass_on`.

children_of() { grep -lsx "PPid:.$1" /proc/[0-9]*/status | cut -d/ -f3; }
is_alive() { grep -qs '^State:.[^ZX]' "/proc/$1/status"; }
has_variable() { grep -qsz "^$2" "/proc/$1/environ"; }
last_mark_is() { [ "$(tail -n1 "$FAIRSLICE_FINISHED_FILE")" = "fairslice: $1" ]; }
await_briefly() { local pid; for pid; do for _ in {1..10}; do is_alive "$pid" && sleep 0.2; done; done; }

# A program whose script has died is below nobody, so it is killed from here after the grace.
await() {
  local pid
  for pid; do
    while is_alive "$pid"; do
      [ -z "$fairslice_grace" ] || ((SECONDS <= fairslice_grace)) || kill_all "$pid"
      sleep 0.2
    done
  done
}

# PID MASK SIGNAL: whether the signal is in that mask of /proc/PID/status.
in_mask() {
  local mask=$(sed -n "s/^$2:.*\(........\)$/\1/p" "/proc/$1/status")
  ((0x${mask:-0} >> ($(kill -l "$3") - 1) & 1))
}

# PID N: a field of /proc/PID/stat, by its number in proc(5).
stat_field() { sed 's/.*) //' "/proc/$1/stat" | cut -d' ' -f$(($2 - 2)); }

is_in_background() { in_mask "$1" SigIgn QUIT; }
is_shell() { [[ $(readlink "/proc/$1/exe") =~ /(sh|ash|bash|dash|ksh|ksh93|zsh|csh|tcsh|busybox)$ ]]; }

# A bash with an EXIT trap catches every fatal signal, VTALRM too, and dies of them all the same.
handles() { in_mask "$1" SigCgt "$2" && ! { is_shell "$1" && in_mask "$1" SigCgt VTALRM; }; }

writers_to() {
  local output
  [ -p "/proc/$1/fd/0" ] || return
  for output in /proc/[0-9]*/fd/[12]; do
    [ "$output" -ef "/proc/$1/fd/0" ] && echo "${output//[a-z]/}" | cut -d/ -f3
  done
}

# PID DEPTH: whether a program that can save writes to it, through any other commands.
follows_a_saver() {
  local writer
  (($2 < 8)) || return
  for writer in $(writers_to "$1"); do
    handles "$writer" TERM || follows_a_saver "$writer" $(($2 + 1)) && return
  done
  return 1
}

# Such as tee, which ends with its input. In `cat data | python train.py`, Python is none.
is_reader() { [ -n "$(writers_to "$1")" ] && { ! handles "$1" TERM || follows_a_saver "$1" 0; }; }

# A launcher that reads its child's output must run on, or a full pipe would block the save.
relays_output() {
  local each end
  for each in $(children_of "$1"); do
    [ -p "/proc/$each/fd/1" ] && ! [ "/proc/$each/fd/1" -ef "/proc/$1/fd/1" ] || continue
    for end in "/proc/$1/fd"/*; do [ "$end" -ef "/proc/$each/fd/1" ] && return; done
  done
  return 1
}

is_torchrun() {
  local rank
  has_variable "$1" TORCHELASTIC_RUN_ID= && return 1
  is_shell "$1" && return 1
  for rank in $(children_of "$1"); do has_variable "$rank" TORCHELASTIC_RUN_ID= && return; done
  return 1
}

# Sort a process and those below it. A wrapper is paused, so that it starts no next command.
sort_out() {
  local pid=$1 name=$(<"/proc/$1/comm") each
  if [ "$name" = srun ]; then
    sruns+=("$pid")
  elif is_reader "$pid"; then
    readers+=("$pid")
  elif is_shell "$pid" && handles "$pid" TERM; then
    # Its trap runs when the foreground command ends, and speaks for those in the background.
    programs+=("$pid")
    for each in $(children_of "$pid"); do
      if is_in_background "$each"; then left+=("$each"); else sort_out "$each"; fi
    done
  elif is_torchrun "$pid"; then
    # On SIGTERM it would signal the ranks' data loaders too, and exit with 1.
    for each in $(children_of "$pid"); do sort_out "$each"; done
    wrappers+=("$pid")
  elif is_shell "$pid" || [ "$name" = timeout ]; then
    kill -STOP "$pid"
    for each in $(children_of "$pid"); do sort_out "$each"; done
    wrappers+=("$pid")
  elif ! handles "$pid" TERM && [ -n "$(children_of "$pid")" ]; then
    if relays_output "$pid"; then relays+=("$pid"); else kill -STOP "$pid"; fi
    # A helper that ignores SIGTERM, as multiprocessing's does, ends with its parent.
    for each in $(children_of "$pid"); do in_mask "$each" SigIgn TERM || sort_out "$each"; done
    wrappers+=("$pid")
  else
    programs+=("$pid")
  fi
}

# Send SIGTERM to the programs below these processes, and return when all have ended.
stop_programs() {
  local programs=() wrappers=() readers=() relays=() sruns=() left=() steps_told=$steps_told pid go_on
  for pid; do is_alive "$pid" && sort_out "$pid"; done
  for pid in "${left[@]}"; do [ "$(<"/proc/$pid/comm")" = srun ] && sruns+=("$pid"); done
  # Only now, or a program could see the file and exit while its script still runs.
  : >"$FAIRSLICE_NOTICE_FILE"
  kill -TERM "${programs[@]}"
  [ ${#sruns[@]} = 0 ] || [ -n "$steps_told" ] || { steps_told=1; stop_steps; }
  await "${programs[@]}" "${sruns[@]}"
  [ ${#left[@]} = 0 ] || stop_programs "${left[@]}"
  # A paused parent has not yet collected their exit codes.
  last_mark_is finished && go_on=1
  for pid in "${programs[@]}" "${sruns[@]}"; do
    [[ $(stat_field "$pid" 52) = [1-9]* ]] && ! is_in_background "$pid" && go_on=
  done
  await_briefly "${relays[@]}"
  for pid in "${wrappers[@]}"; do
    [ -n "$go_on" ] || kill -TERM "$pid"
    kill -CONT "$pid"
    await "$pid"
  done
  # One may outlive its input, as the script does in `yes | ./train.sh`.
  await_briefly "${readers[@]}"
  [ ${#readers[@]} = 0 ] || stop_programs "${readers[@]}"
}

# SIGNAL PID: to each process that handles it, but not to forks that only inherited the handler.
warn_programs() {
  local is_heir=$3 each
  if handles "$2" "$1"; then
    [ -n "$is_heir" ] && (($(stat_field "$2" 9) & 0x40)) && return
    [ "$(<"/proc/$2/comm")" = pt_data_worker ] && return
    is_shell "$2" || is_heir=1
    kill -s "$1" "$2"
  fi
  for each in $(children_of "$2"); do warn_programs "$1" "$each" "$is_heir"; done
}

kill_all() {
  local each below=$(children_of "$1")
  # srun answers SIGTERM by killing its tasks.
  if [ "$(<"/proc/$1/comm")" = srun ]; then kill -TERM "$1"; return; fi
  kill -KILL "$1"
  for each in $below; do kill_all "$each"; done
}

# LEAD_TIME GRACE: wait for $child, and set $status and $had_notice.
# SIGURG is the notice. SIGTERM follows after LEAD_TIME seconds, and SIGKILL after GRACE.
supervise() {
  local lead_time=$1 grace=$2 notifier= name
  on_notice() {
    [ -z "$notifier" ] || return 0
    SECONDS=0
    {
      trap '' TERM
      fairslice_grace=$grace
      ((lead_time == 0)) || : >"$FAIRSLICE_NOTICE_FILE"
      warn
      while ((SECONDS < lead_time)) && is_alive "$child"; do sleep 0.2; done
      stop_programs "$child"
    } >/dev/null 2>&1 &
    notifier=$!
  }
  trap on_notice URG
  for name in HUP INT QUIT USR1 USR2 ALRM TERM XCPU; do trap "pass_on $name" $name; done
  # `wait` loses the exit code if a trap interrupts it as the child ends.
  while kill -0 "$child" || kill -0 "$notifier"; do
    sleep 0.3
    [ -z "$notifier" ] || ((SECONDS <= grace)) || kill_all "$child"
    [ -z "$notifier" ] || ((SECONDS <= grace + 5)) || kill_all "$notifier"
  done 2>/dev/null
  wait "$child" 2>/dev/null
  status=$?
  had_notice=$notifier
}
