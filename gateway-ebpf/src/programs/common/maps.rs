//! Every map, and the ways into them.

use core::ptr;

use aya_ebpf::{
    Global,
    bindings::BPF_F_NO_PREALLOC,
    helpers,
    macros::map,
    maps::{Array, HashMap, LpmTrie, LruHashMap, PerCpuArray, RingBuf, lpm_trie::Key},
};
use byway_ebpf::{
    address::{Address, Tuple},
    dns::{Answer, AnswerKey, MAX_ANSWERS, NameKey, Pattern, Situation},
    flow::{Flow, FlowTable, HOLDERS},
    flow_events::{Event, PLACES, STATE_ENTRIES},
    gateway::{self, AddressKey, MovableAddress, Path, Service},
    prefilter,
    reason::MAX_REASONS,
    relay::SynRecord,
    routing::{
        Destination, Exit, ExitKey, Node, Observation, Prefix, RouteCounters, Rule, RuleKey,
        Source, Uplink,
    },
    settings::Settings,
};

use super::{
    records::{CHUNK_LEN, CHUNKS, Datagram, Fate, HEAD_LEN, Heard, Lookup, NodePort, Ticket},
    scratch,
    scratch::Scratch,
};

#[unsafe(no_mangle)]
static SETTINGS: Global<Settings> = Global::new(Settings {
    secret: 0,
    tcp_idle_seconds: 0,
    udp_idle_seconds: 0,
    slots: 0,
    skipped_ports_first: 0,
    skipped_ports_len: 0,
    agent_port: 0,
    door_port: 0,
    has_short_path: 0,
    padding: 0,
});

/// Reads one field of [`Settings`].
macro_rules! setting {
    ($field:ident) => {
        $crate::common::maps::read_setting(|settings| &settings.$field)
    };
}
pub(crate) use setting;

#[inline(always)]
pub fn read_setting<T: Copy>(field: impl FnOnce(&Settings) -> &T) -> T {
    // SAFETY: `Global` is transparent and initialised. The read is volatile because the loader
    // sets the value.
    unsafe { ptr::read_volatile(field(&*ptr::from_ref(&SETTINGS).cast())) }
}

// Stored. The agent sets the sizes.
#[map]
pub static FLOW_TABLE: Array<FlowTable> = Array::with_max_entries(1, 0);
#[map]
pub static FLOWS: Array<Flow> = Array::with_max_entries(1, 0);
#[map]
pub static FLOW_INDEX: HashMap<Tuple, u32> = HashMap::with_max_entries(1, 0);

// Derived: each agent fills a set of its own.
#[map]
static DESTINATIONS: LpmTrie<[u8; 20], Destination> = LpmTrie::with_max_entries(1 << 22, 0);
/// A section of its own becomes a map with one value, which the programs address with no lookup.
#[unsafe(link_section = ".data.prefilter")]
#[unsafe(no_mangle)]
static mut PREFILTER_BITMAP: [u64; prefilter::WORDS] = [0; prefilter::WORDS];
#[map]
static RULES: LpmTrie<[u8; 12], Rule> = LpmTrie::with_max_entries(1 << 22, 0);
#[map]
static NEXT_HOPS: LpmTrie<[u8; 20], Address> = LpmTrie::with_max_entries(1 << 20, 0);
#[map]
pub static SOURCES: HashMap<Prefix, Source> = HashMap::with_max_entries(8192, BPF_F_NO_PREALLOC);
#[map]
pub static EXITS: HashMap<ExitKey, Exit> = HashMap::with_max_entries(8192, BPF_F_NO_PREALLOC);
#[map]
pub static UPLINKS: HashMap<u32, Uplink> = HashMap::with_max_entries(8192, BPF_F_NO_PREALLOC);
/// A hash map, since the kernel replaces its values in one step.
#[map]
static NODE: HashMap<u32, Node> = HashMap::with_max_entries(1, BPF_F_NO_PREALLOC);
/// By uplink and family, where the CNI masquerades only after the uplink's hook.
#[map]
pub static MASQUERADE_ADDRESSES: HashMap<Prefix, Address> =
    HashMap::with_max_entries(1024, BPF_F_NO_PREALLOC);
#[map]
static PATTERNS: LpmTrie<[u8; 256], Pattern> = LpmTrie::with_max_entries(1 << 20, 0);
#[map]
pub static ANSWERS: HashMap<AnswerKey, Answer> =
    HashMap::with_max_entries(MAX_ANSWERS, BPF_F_NO_PREALLOC);
#[map]
pub static HANDOFFS: RingBuf = RingBuf::with_byte_size(1 << 20, 0);
/// When the agent last said that it serves each of its [duties](byway_ebpf::settings::duty).
#[map]
pub static HEARTBEAT: Array<u64> = Array::with_max_entries(3, 0);
#[map]
pub static HANDOFF_BUDGETS: LruHashMap<u32, u64> = LruHashMap::with_max_entries(2048, 0);
/// Until when the agent takes a pod's TCP connections to a server, after it sent a truncated answer.
#[map]
pub static TCP_INVITATIONS: LruHashMap<Tuple, u64> = LruHashMap::with_max_entries(1024, 0);
/// The addresses at which pods reach the agent's own resolver.
#[map]
pub static RESOLVERS: HashMap<Prefix, u32> = HashMap::with_max_entries(4096, BPF_F_NO_PREALLOC);
#[map]
pub static LOOKUPS: LruHashMap<u64, Lookup> = LruHashMap::with_max_entries(8192, 0);
/// The start of a message of DNS over TCP, until enough of it has come.
#[map]
pub static MESSAGE_HEADS: LruHashMap<u64, [u64; HEAD_LEN / 8]> =
    LruHashMap::with_max_entries(256, 0);
/// What a pod's own server last told it, by the hash of the pod, the name and the type.
#[map]
pub static HEARD: LruHashMap<u64, Heard> = LruHashMap::with_max_entries(16384, 0);
#[unsafe(link_section = ".data.dns")]
#[unsafe(no_mangle)]
static mut DNS_SITUATION: [u64; size_of::<Situation>() / 8] = [0; size_of::<Situation>() / 8];
/// The virtual IP of each first packet that is in the stack with its true address.
#[map]
pub static READDRESSED: LruHashMap<Tuple, Address> = LruHashMap::with_max_entries(1024, 0);
/// The slots of the latest UDP flows, by their replies' tuples less the server's port.
#[map]
pub static NEW_UDP_FLOWS: LruHashMap<Tuple, u32> = LruHashMap::with_max_entries(2048, 0);

#[map]
pub static SCRATCH: PerCpuArray<Scratch> = PerCpuArray::with_max_entries(2, 0);
/// The packet's bytes, while it serves as a probe.
#[map]
pub static SAVED_BYTES: PerCpuArray<[u8; CHUNK_LEN]> = PerCpuArray::with_max_entries(CHUNKS, 0);

// Handed on to a new agent while their layout stays the same. A `name` is that of the pin.
#[map]
pub static ROUTE_COUNTERS: HashMap<u64, RouteCounters> =
    HashMap::with_max_entries(1 << 17, BPF_F_NO_PREALLOC);
/// How many flows each sender has.
#[map(name = "HOLDINGS")]
pub static FLOW_COUNTS: Array<u64> = Array::with_max_entries(HOLDERS, 0);
#[map]
pub static DROPS: PerCpuArray<u64> = PerCpuArray::with_max_entries(MAX_REASONS, 0);
/// Shared, since one agent's programs probe another's while it takes over.
#[map]
pub static PROBES_SEEN: PerCpuArray<u32> = PerCpuArray::with_max_entries(1, 0);
/// A byte for each destination port, which says how flows to it have gone.
#[map]
pub static FLOW_PORTS: Array<[u8; 256]> = Array::with_max_entries(256, 0);
#[map]
pub static TICKETS: LruHashMap<u32, Ticket> = LruHashMap::with_max_entries(8192, 0);
/// Until when a pod may open flows to a destination and port without asking the firewall again.
/// Under a tuple at an uplink, it has whose SYN left a [conntrack entry](crate::conntrack::stale_entries).
#[map]
pub static ADMISSIONS: LruHashMap<Tuple, u64> = LruHashMap::with_max_entries(8192, 0);
/// TCP flows that ended while their sender may still speak.
#[map]
pub static ENDED: LruHashMap<Tuple, u64> = LruHashMap::with_max_entries(16384, 0);
/// The exit by which a late packet with this tuple may come, or one between these two addresses has come.
#[map(name = "STRAYS")]
pub static LATE_REPLIES: LruHashMap<Tuple, u32> = LruHashMap::with_max_entries(8192, 0);
/// Until when a tuple keeps its path, above all as the reply to an inbound datagram.
#[map]
pub static INBOUND: LruHashMap<Tuple, u64> = LruHashMap::with_max_entries(32768, 0);
#[map]
pub static NODE_PORTS: LruHashMap<Tuple, NodePort> = LruHashMap::with_max_entries(8192, 0);
#[map]
pub static FRAGMENTS: LruHashMap<Datagram, Fate> = LruHashMap::with_max_entries(4096, 0);
#[map]
pub static OBSERVED: LruHashMap<Tuple, Observation> = LruHashMap::with_max_entries(8192, 0);
/// Until when a pod counts as a DNS server, by its interface and the hash of a name.
#[map]
pub static DNS_SERVERS: LruHashMap<[u64; 2], u64> = LruHashMap::with_max_entries(4096, 0);
#[map]
pub static FLOW_EVENTS: Array<Event> = Array::with_max_entries(PLACES, 0);
#[map]
pub static FLOW_EVENTS_STATE: Array<u64> = Array::with_max_entries(STATE_ENTRIES, 0);
/// The generation of the pod behind each SYN record.
#[map]
pub static SYN_RECORDS: LruHashMap<SynRecord, u32> = LruHashMap::with_max_entries(8192, 0);
#[map]
pub static GATEWAY_EXITS: HashMap<u32, gateway::Exit> =
    HashMap::with_max_entries(1024, BPF_F_NO_PREALLOC);
#[map]
pub static GATEWAY_PATHS: HashMap<AddressKey, Path> =
    HashMap::with_max_entries(8192, BPF_F_NO_PREALLOC);
#[map]
pub static GATEWAY_SERVICES: HashMap<u32, Service> =
    HashMap::with_max_entries(1024, BPF_F_NO_PREALLOC);
#[map]
pub static MOVABLE_ADDRESSES: HashMap<AddressKey, MovableAddress> =
    HashMap::with_max_entries(8192, BPF_F_NO_PREALLOC);
/// The cookies of the agent's own sockets.
#[map]
pub static OWN_SOCKETS: LruHashMap<u64, u8> = LruHashMap::with_max_entries(4096, 0);

/// Turns what a lookup returned into a reference.
#[inline(always)]
pub fn entry<V>(found: Option<*mut V>) -> Option<&'static mut V> {
    // SAFETY: the kernel keeps a value's memory valid until the program ends. Other CPUs may write
    // it too, but every value is plain numbers, and words that are contended go through `atomic`.
    found.map(|value| unsafe { &mut *value })
}

#[inline(always)]
fn longest_match<'a, K, const LEN: usize, V>(
    trie: &'a LpmTrie<[u8; LEN], V>,
    key: &K,
) -> Option<&'a V> {
    const { assert!(size_of::<K>() == 4 + LEN) };
    // SAFETY: `Key` is packed, has the same size, and any bytes are a valid one.
    trie.get(unsafe { &*ptr::from_ref(key).cast::<Key<[u8; LEN]>>() })
}

#[inline(always)]
pub fn destination(key: &Prefix) -> Option<&'static mut Destination> {
    entry(longest_match(&DESTINATIONS, key).map(|it| ptr::from_ref(it).cast_mut()))
}

#[inline(always)]
pub fn rule(key: &RuleKey) -> Option<&'static Rule> {
    // The agent writes a group's rules before it names the group.
    super::atomic::order_loads();
    longest_match(&RULES, key)
}

#[inline(always)]
pub fn next_hop(key: &Prefix) -> Option<&'static Address> {
    longest_match(&NEXT_HOPS, key)
}

#[inline(always)]
pub fn pattern(key: &NameKey) -> Option<&'static Pattern> {
    longest_match(&PATTERNS, key)
}

#[inline(always)]
pub fn node() -> Option<&'static Node> {
    entry(NODE.get_ptr_mut(0)).map(|node| &*node)
}

/// Reads one field of [`Situation`].
#[inline(always)]
pub fn situation(field: impl FnOnce(&Situation) -> &u32) -> u32 {
    // SAFETY: the words are a valid `Situation`. The read is volatile because the agent writes.
    unsafe { ptr::read_volatile(field(&*(&raw const DNS_SITUATION).cast())) }
}

/// One or zero.
#[inline(always)]
pub fn prefilter_bit(bit: u32) -> u64 {
    let word = (&raw const PREFILTER_BITMAP).cast::<u64>();
    // SAFETY: the index is reduced to the array's length. The read is volatile because the agent writes.
    let word = unsafe {
        word.add(scratch::index_below::<{ prefilter::WORDS }>(bit / 64))
            .read_volatile()
    };
    word >> (bit % 64) & 1
}

pub const SECOND: u64 = 1_000_000_000;

/// The monotonic clock, to a timer tick.
#[inline(always)]
pub fn now() -> u64 {
    // SAFETY: the helper takes no argument.
    unsafe { helpers::bpf_ktime_get_coarse_ns() }
}

#[inline(always)]
pub fn random() -> u32 {
    // SAFETY: the helper takes no argument.
    unsafe { helpers::bpf_get_prandom_u32() }
}

/// Whether a map of deadlines has one for `key` that is still ahead.
#[inline(always)]
pub fn is_current(deadlines: &LruHashMap<Tuple, u64>, key: &Tuple) -> bool {
    entry(deadlines.get_ptr_mut(key)).is_some_and(|deadline| now() < *deadline)
}

/// Where the tuple's destination leads.
#[inline(never)]
pub fn true_address(tuple: &Tuple) -> Option<&'static Address> {
    destination(&Prefix::host(0, tuple.family, tuple.destination)).map(|it| &it.true_address)
}
