#!/bin/sh
# Stands in for `tailscale` when containerboot runs `tailscale up`. containerboot would give up at the first
# failure, and with tailscaled gone, the agent could not tell that the node must log in.
set -eu
PATH=${PATH#*:}
log=$TS_STATE_DIR/login-log

# The output is shown as it comes, since it may ask for a login by hand.
attempt() {
  { tailscale "$@" 2>&1 && echo "Logged in."; } | tee "$log"
  grep -qx "Logged in." "$log"
}

# From 0.28, Headscale takes a node's tags only from its auth key, and refuses a node that asks for them.
attempt_with_the_keys_tags() {
  for argument; do
    shift
    case $argument in
      --advertise-tags=*) tags=${argument#*=} ;;
      *) set -- "$@" "$argument" ;;
    esac
  done
  attempt "$@" || return
  IFS=,
  for tag in ${tags-}; do
    tailscale status --json --peers=false | grep -q "\"$tag\"" && continue
    echo "The auth key does not have $tag. Store a key with the tags of tailscale.tags, and then delete this node in Headscale."
    tailscale logout
    return 1
  done
}

until attempt "$@"; do
  if [ -n "${TS_AUTHKEY-}" ] && [ -n "$LOGIN_SERVER" ] && grep -q "requested tags" "$log"; then
    attempt_with_the_keys_tags "$@" && break
  fi
  sleep 5
done
