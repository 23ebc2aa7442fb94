#!/usr/bin/env bash
# Scripts with pipes and background jobs: `pipelines.sh NAME`.
mark() { echo $$ >mark; }

steps() {
  for step in $(seq 20); do
    echo "step $step"
    sleep 0.3
  done
}

# It waits for all its children. One is the `tee` that copies its output, and that waits for the script.
wait_for_tee() {
  exec > >(tee run.txt)
  steps
  mark
  wait
}

# It asks a filter for one line at a time. The second filter buffers its output, so the answer never comes.
buffered_filter() {
  for option in --unbuffered --posix; do
    coproc filter { exec sed "$option" s/row/line/; }
    [ "$option" = --posix ] && mark
    for row in $(seq 20); do
      echo "row $row" >&"${filter[1]}"
      read -r answer <&"${filter[0]}"
      echo "$answer"
      sleep 0.3
    done
    kill $!
    wait
  done
}

# A container's first process starts a service and follows its log. The service is killed, as for lack of memory.
dead_service() {
  touch service.log
  redis-server --bind 127.0.0.1 --save '' --pidfile "$PWD/service.pid" >>service.log &
  tail -f service.log
}

# Healthy. A background job prints dots while the script lets a change settle for five minutes.
progress_dots() {
  steps
  while sleep 2; do printf .; done &
  mark
  sleep 300
  kill $!
}

# Healthy. It starts two services that nobody uses, and ends when either does.
two_services() {
  trap 'kill $(jobs -p)' EXIT
  redis-server --bind 127.0.0.1 --save '' | sed -u 's/^/cache: /' &
  python -m http.server --bind 127.0.0.1 8000 2>&1 | sed -u 's/^/web: /' &
  mark
  wait -n
}

# Healthy. It gives a service five minutes to come up, which takes one, and then uses it.
late_service() {
  mark
  for _ in $(seq 100); do
    curl -sf http://127.0.0.1:8200/ && break
    sleep 3
  done
  while curl -sf http://127.0.0.1:8200/; do
    echo sent
    sleep 1
  done
}

# Healthy. A named pipe holds two tokens, and the loop waits for one while two long jobs have them.
fifo_tokens() {
  mkfifo tokens
  exec 3<>tokens
  printf '\n\n' >&3
  for job in $(seq 100); do
    read -r -u 3
    [ "$job" = 21 ] && mark
    {
      if [ "$job" -le 20 ]; then sleep 0.5; else sleep 100; fi
      echo "job $job"
      echo >&3
    } &
  done
  wait
}

# Healthy. One slow download goes to three readers, which say nothing until it ends.
fan_out() {
  mark
  curl -sS --limit-rate 4k http://127.0.0.1:8100/file | tee >(sha256sum) >(wc -c) | gzip -1 >file.gz
}

"$1"
