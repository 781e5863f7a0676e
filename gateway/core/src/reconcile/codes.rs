//! The codes of the problems that the loop itself finds.

byway_config::codes! {
    STARTING = "starting": "The agent has yet to read its configuration, list the cluster's objects, resolve a name or attach its programs",
    KERNEL_REFUSED = "kernel_refused": "The agent cannot read the node's network, or change the kernel's tables, hooks or routes",
    STATE_UNWRITABLE = "state_unwritable": "The state directory is full or cannot be written",
    RELAY_UNAVAILABLE = "relay_unavailable": "The relay's device or port cannot be made",
    CONNTRACK_UNREACHABLE = "conntrack_unreachable": "The conntrack entries of pods that have gone cannot be deleted",
    CILIUM_UNREADABLE = "cilium_unreadable": "One of Cilium's maps cannot be read",
    HOOK_FAILED = "hook_failed": "An interface cannot be hooked",
    HOOK_OUTRANKED = "hook_outranked": "Another tc filter runs before byway's",
    UPLINK_UNKNOWN = "uplink_unknown": "No interface seems to lead out of the node",
    NODE_BYPASSED = "node_bypassed": "Pods' traffic can leave without passing the node's stack",
    NOTHING_CAPTURED = "nothing_captured": "There are no routes, or none of them captures an address",
    TEAM_OVER_BUDGET = "team_over_budget": "A team's routes need too many kernel rules",
    FLOW_TABLE_SIZE_KEPT = "flow_table_size_kept": "The flow table keeps the size that an earlier agent gave it",
    SHARED_ADDRESS = "shared_address": "Names of two routes resolve to one address",
    VIRTUAL_POOL_FULL = "virtual_pool_full": "No virtual IP is free for a name",
    HOST_LOOKUPS_UNANSWERED = "host_lookups_unanswered": "The node's own lookups are not answered, since the agent's resolver is on the node",
    ALIASES_UNSEEN = "aliases_unseen": "Some pods lack the hook that would see an alias in the answer of a DNS cache on the node",
    NAME_QUOTA = "name_quota": "A pod has asked for too many names under wildcards",
    ADDRESS_QUOTA = "address_quota": "Names have had too many addresses, so new ones are not told",
    NEEDS_CLUSTER = "needs_cluster": "A route selects pods or nodes, and the agent runs from files",
}
