#!/usr/bin/env bash
# Shell scripts that parse, or that wait for other processes: `monitors.sh NAME`.
mark() { echo $$ >mark; }

# A parser in the shell looks for the closing quote of a string that has none.
unclosed_string() {
  for number in $(seq 31); do
    text="record $number\""
    ((number == 31)) && text="cut off" && mark
    while [[ ${text:0:1} != '"' ]]; do text=${text:1}; done
    echo "parsed $number"
    sleep 0.2
  done
}

# It stops its helper and waits for it, but the last helper was started while the signal was ignored.
deaf_helper() {
  touch pings
  for round in $(seq 16); do
    ((round == 16)) && trap '' TERM
    tail -f pings &
    sleep 0.5
    ((round == 16)) && mark
    kill $!
    wait $!
    echo "round $round"
  done
}

# Healthy. It looks every five minutes whether someone else's job has ended, and then starts its own.
after_other_job() {
  mark
  while ps -e -o args= | grep -q '^sleep 400$'; do
    echo "the machine is taken"
    sleep 5m
  done
  echo "training"
}

# Healthy. It looks every second whether its download is still there, and gives it 15 minutes.
with_deadline() {
  curl -sSo image http://127.0.0.1:8100/file &
  mark
  for ((left = 900; left > 0; left--)); do
    ps -p $! >/dev/null || return 0
    sleep 1
  done
  return 1
}

"$1"
