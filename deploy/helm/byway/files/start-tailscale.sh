#!/bin/sh
# Runs in Tailscale's image, around its containerboot.
set -eu
trap 'exit 0' TERM

has_device() { grep -Eq '^ *(cni-)?tailscale0:' /proc/net/dev; }

# Two tailscaleds in one network would remove each other's routes and firewall rules.
# The other one may only be restarting, so it must stay away for a minute.
rm -f "$TS_STATE_DIR/standing-by"
seconds_left=0
while :; do
  if has_device; then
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

# Under its usual name, Calico would take the device's address for the node's, and Cilium its MTU for the pods'.
# Both pass over this one, and byway's agent adds tailscale0 as an alternative name.
export TS_TAILSCALED_EXTRA_ARGS="--tun=cni-tailscale0 ${TS_TAILSCALED_EXTRA_ARGS-}"
device=${TS_TAILSCALED_EXTRA_ARGS##*--tun[= ]}
device=${device%% *}
families=4
[ ! -e /proc/net/if_inet6 ] || families="4 6"

# tailscaled's rule 5270 offers all its routes to the whole node. These jump over it, for all but the
# tailnet's own devices and the sockets that are bound to the device.
# shellcheck disable=SC2153
ip_rules() {
  case $ACCEPT_ROUTES,$2 in
    true,*) shared="suppress_prefixlength 0" ;;
    *,4) shared="to 100.64.0.0/10 suppress_prefixlength 31" ;;
    *) shared="to fd7a:115c:a1e0::/48 suppress_prefixlength 47" ;;
  esac
  for rule in "5271 nop" "5267 lookup 52 $shared" "5268 oif $device lookup 52" "5269 goto 5271"; do
    # shellcheck disable=SC2086
    case $1 in
      # systemd-networkd removes every rule that is neither its own nor the kernel's.
      add) ip "-$2" rule add pref $rule protocol kernel || return ;;
      delete) ip "-$2" rule delete pref "${rule%% *}" 2>/dev/null || true ;;
    esac
  done
}

# It replaces "shields up", which remembers only 512 UDP flows.
firewall_rule() {
  program=iptables-nft
  [ "$2" = 4 ] || program=ip6tables-nft
  "$program" -t mangle "$1" PREROUTING -i "$device" -m conntrack ! --ctstate ESTABLISHED,RELATED -j DROP
}

close_node() {
  for family in $families; do
    firewall_rule -C "$family" 2>/dev/null || firewall_rule -I "$family" || return
  done
}

restore_node() {
  for family in $families; do
    ip_rules delete "$family"
    firewall_rule -D "$family" 2>/dev/null || true
  done
}

restore_node
accept_routes=true
for family in $families; do
  ip_rules add "$family" || accept_routes=
done
if [ -z "$accept_routes" ]; then
  restore_node
  echo "Cannot add ip rules, so there is no exit node, and only tailscale.acceptRoutes reaches subnets. The image needs iproute2."
  [ -z "$EXIT_NODE" ] || exit 1
  accept_routes=$ACCEPT_ROUTES
fi
if close_node; then
  shields_up=false
  while sleep 2; do close_node || tailscale set --shields-up || true; done &
  guard=$!
else
  shields_up=true
  echo "Cannot add a firewall rule, so shields are up, and only 512 UDP flows get replies. The node needs nftables, and the image iptables-nft."
fi

# containerboot asks for a new key only if its key is in a configuration file, and looks for the new one there.
# `read` and `printf` are built in, so the key is never among a process's arguments.
write_config() {
  [ -f "$KEY_FILE" ] || return 1
  key=
  read -r key <"$KEY_FILE" || true
  config=$TS_EXPERIMENTAL_VERSIONED_CONFIG_DIR/cap-95.hujson
  [ "$key" != "${written-?}" ] || return 0
  printf '{"AuthKey":"%s","Hostname":"%s","ShieldsUp":%s,"acceptRoutes":%s,%s\n' \
    "$key" "$NODE_NAME" "$shields_up" "$accept_routes" "${SETTINGS#?}" >"$config.new"
  mv "$config.new" "$config"
  written=$key
}

stop() {
  kill "${guard-}" "${boot-}" 2>/dev/null || true
  [ -z "${boot-}" ] || wait "$boot" || true
  # While the device is there, the rules protect the node.
  for _ in 1 2 3 4 5; do
    has_device || break
    sleep 1
  done
  has_device || restore_node
}
trap stop EXIT

if [ -n "${KEY_FILE-}" ]; then
  mkdir -p "$TS_EXPERIMENTAL_VERSIONED_CONFIG_DIR"
  write_config || echo "Waiting for byway's key controller to issue this node's key."
  until write_config; do sleep 1; done
  while sleep 2; do write_config || true; done &
else
  export TS_EXTRA_ARGS="--shields-up=$shields_up --accept-routes=$accept_routes $TS_EXTRA_ARGS"
fi

# A name can be resolved only after the login, and `tailscale up` takes the choice back.
# With DNS accepted, MagicDNS passes lookups to the exit node. The read-only container's own DNS stays as it is.
if [ -n "$EXIT_NODE" ]; then
  while sleep 2; do
    tailscale status --peers=false >/dev/null 2>&1 || continue
    tailscale set --exit-node="$EXIT_NODE" --exit-node-allow-lan-access --accept-dns || true
    sleep 8
  done &
fi

mkdir -p "$TS_STATE_DIR/bin"
printf '%s\n' "$LOGIN_SCRIPT" >"$TS_STATE_DIR/bin/tailscale"
chmod +x "$TS_STATE_DIR/bin/tailscale"
PATH=$TS_STATE_DIR/bin:$PATH containerboot &
boot=$!
wait "$boot"
