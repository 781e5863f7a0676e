#!/bin/sh
# Runs in Tailscale's image, before its containerboot.
set -eu
trap 'exit 0' TERM

# Two tailscaleds in one network would remove each other's routes and firewall rules.
# The other one may only be restarting, so it must stay away for a minute.
rm -f "$TS_STATE_DIR/standing-by"
seconds_left=0
while :; do
  if grep -Eq '^ *(cni-)?tailscale0:' /proc/net/dev; then
    [ "$seconds_left" -gt 0 ] || echo "This node has a tailscale0 already, which byway will use. Standing by."
    touch "$TS_STATE_DIR/standing-by"
    seconds_left=60
  fi
  [ "$seconds_left" -gt 0 ] || break
  sleep 3
  seconds_left=$((seconds_left - 3))
done
# containerboot takes the socket's existence to mean that tailscaled listens.
rm -f "$TS_STATE_DIR/standing-by" "$TS_SOCKET"

# containerboot joins this to the port with a bare colon.
case $KUBERNETES_SERVICE_HOST in
  *:*) KUBERNETES_SERVICE_HOST="[$KUBERNETES_SERVICE_HOST]" ;;
esac

# containerboot asks for a new key only if its key is in a configuration file, and looks for the new one there.
# `read` and `printf` are built in, so the key is never among a process's arguments.
write_config() {
  [ -f "$KEY_FILE" ] || return 1
  key=
  read -r key <"$KEY_FILE" || true
  config=$TS_EXPERIMENTAL_VERSIONED_CONFIG_DIR/cap-95.hujson
  [ "$key" != "${written-?}" ] || return 0
  printf '{"AuthKey":"%s","Hostname":"%s",%s\n' "$key" "$NODE_NAME" "${SETTINGS#?}" >"$config.new"
  mv "$config.new" "$config"
  written=$key
}
if [ -n "${KEY_FILE-}" ]; then
  mkdir -p "$TS_EXPERIMENTAL_VERSIONED_CONFIG_DIR"
  write_config || echo "Waiting for byway's key controller to issue this node's key."
  until write_config; do sleep 1; done
  while sleep 2; do write_config || true; done &
fi

# Under its usual name, Calico would take the device's address for the node's, and Cilium its MTU for the pods'.
# Both pass over this one, and byway's agent adds tailscale0 as an alternative name.
export TS_TAILSCALED_EXTRA_ARGS="--tun=cni-tailscale0 ${TS_TAILSCALED_EXTRA_ARGS-}"
exec containerboot
