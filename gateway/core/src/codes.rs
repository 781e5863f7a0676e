//! The codes of the problems that are neither the configuration's nor the loop's.

pub use byway_config::codes::{SECRET_UNUSABLE, WIREGUARD_DEVICE_FAILED, WIREGUARD_FILE_INVALID};
use byway_config::problem::{Code, Place, Problem};

byway_config::codes! {
    // Exits
    INTERFACE_MISSING = "interface_missing": "An exit's interface does not exist",
    INTERFACE_UNUSABLE = "interface_unusable": "An exit's interface is down, has no address, or is of an unsupported type",
    EXIT_NOT_READY = "exit_not_ready": "An exit's device, hooks, key or health check is still being set up",
    AGENT_NEEDED = "agent_needed": "A proxy exit is down because no agent is running",
    PROBE_FAILED = "probe_failed": "An exit's `probe` gets no answer",
    PROBE_NOT_SENT = "probe_not_sent": "The agent cannot open a socket for an exit's `probe`",
    SECRET_OUTDATED = "secret_outdated": "An exit's Secret or file is broken, and its last good version stays in use",
    TAILSCALE_LOGGED_OUT = "tailscale_logged_out": "tailscaled is logged out or stopped",
    TAILSCALE_UNAPPROVED = "tailscale_unapproved": "The node awaits approval in the tailnet",
    TAILSCALE_KEY_EXPIRING = "tailscale_key_expiring": "The node's Tailscale key expires within 14 days",
    TAILSCALE_KEY_EXPIRED = "tailscale_key_expired": "The node's Tailscale key has expired",
    WIREGUARD_SETTING_IGNORED = "wireguard_setting_ignored": "A setting of a wg-quick file has no effect",
    WIREGUARD_DUPLICATE_KEY = "wireguard_duplicate_key": "Two files or two exits have the same private key",
    WIREGUARD_POOL_EXHAUSTED = "wireguard_pool_exhausted": "A pool has no key left for this node",
    WIREGUARD_LEASE_FAILED = "wireguard_lease_failed": "The node cannot claim a key's Lease, or has lost it",
    WIREGUARD_ENDPOINT_UNRESOLVED = "wireguard_endpoint_unresolved": "A peer's address is not known",
    WIREGUARD_NO_HANDSHAKE = "wireguard_no_handshake": "A peer does not answer",
    WIREGUARD_ALLOWED_IPS = "wireguard_allowed_ips": "Packets were routed to addresses that no `AllowedIPs` covers",
    PROXY_UNREACHABLE = "proxy_unreachable": "An upstream proxy cannot be resolved or reached",
    PROXY_CHECK_FAILED = "proxy_check_failed": "An upstream proxy refuses or fails its health check",
    PROXY_HANDSHAKE_FAILED = "proxy_handshake_failed": "Pods' connections fail at the upstream proxy's authentication or TLS",
    RELAY_BLOCKED = "relay_blocked": "The node's firewall drops connections to byway's transparent proxy",
    SOURCE_MISSING = "source_missing": "The node holds none of an exit's `source` addresses",
    NO_GATEWAY = "no_gateway": "No Node has the labels of an exit's `gateway`, or the Nodes cannot be read",
    TOO_MANY_GATEWAYS = "too_many_gateways": "An exit's `gateway` selects more than 16 nodes, and the rest are not used",
    GATEWAY_KEY_MISSING = "gateway_key_missing": "The key by which agents know each other's packets cannot be read or made",
    GATEWAY_SILENT = "gateway_silent": "A gateway does not answer: it is down, or its UDP port is blocked",
    GATEWAY_UNREADY = "gateway_unready": "A gateway answers, but its device, tunnel or address is not usable",
    AGENT_UNREACHABLE = "agent_unreachable": "A node has no agent, or its agent does not answer",
    ROUTE_SELECTS_NO_POD = "route_selects_no_pod": "A route's `from` selects no pod in the cluster",
    FLOW_LOG_UNWRITABLE = "flow_log_unwritable": "The flow log cannot be written",
    ADDRESS_IN_USE = "address_in_use": "Another host or exit has a floating address",
    ADDRESS_DROPPED = "address_dropped": "The gateways' network does not carry a floating address",
    EXIT_UNHEALTHY = "exit_unhealthy": "An earlier release found fault with an exit, and stored no code",
    // Names, pods and devices
    NAME_UNRESOLVED = "name_unresolved": "The resolver fails for a routed name that has no address yet",
    NAME_STALE = "name_stale": "The resolver fails for a routed name, whose last addresses stay in use",
    NAME_NOT_FOUND = "name_not_found": "A routed name has no address in DNS",
    POD_INTERFACE_MISSING = "pod_interface_missing": "A pod's address is on no veth or netkit device",
    POD_UNIDENTIFIED = "pod_unidentified": "An address on a pod's interface belongs to no known pod",
    UPLINK_MISSING = "uplink_missing": "`--uplink` names no interface",
    BRIDGE_SHARED = "bridge_shared": "Pods share a bridge with an uplink",
    LINK_TYPE_UNSUPPORTED = "link_type_unsupported": "An interface has a link type that byway cannot read",
    BLACKHOLE_ROUTE = "blackhole_route": "A blackhole, unreachable or prohibit route covers a routed range",
    ON_LINK_DESTINATION = "on_link_destination": "A routed range lies in the node's own subnet",
    TOO_MUCH_OVERLAP = "too_much_overlap": "So many routes lie within so many others that the kernel would need too many rules",
    // The API server and the agent's ports
    API_FAILING = "api_failing": "A request to the API server fails",
    API_FORBIDDEN = "api_forbidden": "The agent lacks an RBAC permission",
    NODE_NOT_FOUND = "node_not_found": "The cluster has no Node with the agent's node name",
    PORT_UNAVAILABLE = "port_unavailable": "The agent cannot listen on a port of its own",
    CERTIFICATE_UNUSABLE = "certificate_unusable": "The certificate of the metrics and the page cannot be read or used",
    DATA_DIR_UNWRITABLE = "data_dir_unwritable": "The data directory cannot be written, so the routes would not outlast a reboot",
    BOOT_UNPROTECTED = "boot_unprotected": "The container runtime will not run byway's NRI plugin, so pods can start before the routes are in force",
    // Only from `check`
    NO_ROUTES = "no_routes": "The files hold no route",
    SEVERAL_NAMESPACES = "several_namespaces": "The ConfigMaps are in several namespaces, and `--namespace` is not given",
    // Only from `doctor`
    KERNEL_TOO_OLD = "kernel_too_old": "The kernel is older than 6.1",
    PROGRAMS_REFUSED = "programs_refused": "The kernel refuses the eBPF programs",
    CAPABILITIES_MISSING = "capabilities_missing": "The process lacks a capability that the agent needs",
    USER_NAMESPACE = "user_namespace": "The process is in a user namespace",
    BPFFS_MISSING = "bpffs_missing": "The pin directory is not on a BPF filesystem",
    BPFFS_READ_ONLY = "bpffs_read_only": "The BPF filesystem is mounted read-only",
    PIN_DIR_MISMATCH = "pin_dir_mismatch": "The agent uses another pin directory",
    NO_UPLINK = "no_uplink": "No interface leads off the node",
    TC_CONFLICT = "tc_conflict": "The CNI replaces classic tc filters",
    HOOK_MISSING = "hook_missing": "byway's program is not attached to an interface",
    HOOK_NOT_FIRST = "hook_not_first": "Another program or filter runs before byway's",
    POD_MTU_LOWERED = "pod_mtu_lowered": "The CNI has taken the pods' MTU from a tunnel",
    TUNNEL_MTU_TOO_HIGH = "tunnel_mtu_too_high": "A tunnel's MTU leaves no room for its headers",
    CNI_TUNNEL_ADDRESS = "cni_tunnel_address": "The CNI has taken a tunnel's address for the node's",
    MATCH_NEVER_CAPTURED = "match_never_captured": "A route matches only addresses of the node or the cluster",
    MATCH_COVERS_PODS = "match_covers_pods": "A route matches pod addresses that `cluster` does not list",
    TUNNEL_ROUTE_OVERLAP = "tunnel_route_overlap": "A route into a tunnel overlaps the node's network or its pods",
    EXIT_NODE_TAKES_ALL = "exit_node_takes_all": "A Tailscale exit node gets all of the node's traffic",
    VIRTUAL_POOL_OVERLAP = "virtual_pool_overlap": "The virtual IPs overlap addresses that are in use",
    EXIT_LACKS_FAMILY = "exit_lacks_family": "No exit of a route has an address of a family that it matches",
    STATE_DAMAGED = "state_damaged": "A file of the state directory is damaged",
    NODE_UNREADABLE = "node_unreadable": "Part of the node's state cannot be read",

    AGENT_STOPPED = "agent_stopped": "An agent ran on this node, and none is running now",
    AGENT_FROZEN = "agent_frozen": "The agent's process exists, but has done nothing for 10 s",
}

/// For a problem that is in no file.
pub fn error(code: Code, message: impl Into<String>) -> Problem {
    Problem::error(code, Place::default(), message)
}

/// For a problem that is in no file.
pub fn warning(code: Code, message: impl Into<String>) -> Problem {
    Problem::warning(code, Place::default(), message)
}
