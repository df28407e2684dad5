# Runs its arguments again after a crash. A clean stop and bad settings end it.
trap 'kill "$child"; wait "$child"; exit $?' TERM INT
while :; do
  "$@" &
  child=$!
  wait "$child"
  code=$?
  case $code in 0 | 2) exit $code ;; esac
  sleep 1 &
  child=$!
  wait "$child"
done
