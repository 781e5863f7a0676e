//! The eBPF programs and their maps. This is the only crate that uses aya or rtnetlink.

mod cilium;
mod debug_log;
mod examine;
mod features;
mod flow_events;
mod flow_table;
mod gateways;
mod handoffs;
mod hooks;
mod inspect;
mod lookup;
mod lru;
pub mod net;
mod pins;
mod prefilter;
mod programs;
mod recovery;
mod syn_records;
mod sys;
mod tcx;
mod typed;

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    fs,
    net::IpAddr,
    ops::RangeInclusive,
    os::fd::{AsFd, BorrowedFd},
    sync::{Arc, Mutex},
    time::Duration,
};

use anyhow::{Context, Result};
use aya::{
    Ebpf, EbpfLoader,
    maps::{Array, Map, MapData},
};
use byway_core::{
    endpoints::source_verification::{Owner, Owners},
    policy::tables::Write,
};
use byway_ebpf::{
    address::{Address, Tuple, family, protocol},
    dns::{Answer, AnswerKey, NameKey, Pattern, Situation},
    flow::{side, slots_for},
    routing::{
        Destination, Exit, ExitKey, Node, Prefix, RouteCounters, Rule, RuleKey, Source, USE_TICK,
        Uplink, socket_use,
    },
    settings::{ALL_PORTS, FIRST_PORT, Settings, duty},
};
use byway_io::clock;

pub use self::{
    cilium::Cilium,
    examine::{occupants, try_loading},
    flow_table::{Control, FlowTable, has_expired},
    gateways::{GatewayEntries, GatewayTables},
    handoffs::Handoffs,
    hooks::{Hooks, remove_hooks},
    inspect::Inspector,
    pins::{PinLock, Pins, is_on_bpffs},
    programs::Programs,
    recovery::recover_pins,
    syn_records::SynRecords,
    tcx::{Occupant, is_supported as has_tcx},
};
use self::{
    handoffs::LivenessSocket,
    pins::{CONTROL_PROGRAM, DERIVED_MAPS, KEPT_MAPS, STORED_MAPS},
    prefilter::PrefilterBitmap,
    typed::{Hash, Plain, Trie},
};

const OBJECT: &[u8] = aya::include_bytes_aligned!(concat!(env!("OUT_DIR"), "/byway-programs"));
/// With fewer ports than this outside the node's ephemeral range, flows share that range.
const FEWEST_PORTS: u32 = 8192;

pub struct Options {
    pub max_flows: u32,
    pub tcp_idle_seconds: u32,
    pub udp_idle_seconds: u32,
    pub debug: bool,
    pub door_port: Option<u16>,
}

/// Newly loaded programs with empty tables of their own, and the node's one flow table.
pub struct Datapath {
    pub programs: Programs,
    pub cilium: Cilium,
    pub flows: FlowTable,
    pub control: Control,
    pub own_sockets: OwnSockets,
    pub handoffs: Handoffs,
    pub syn_records: SynRecords,

    _liveness_socket: LivenessSocket,
    heartbeat: Array<MapData, u64>,
    tcp_invitations: Hash<Tuple, u64>,
    /// It differs from the option if an earlier agent made the table.
    pub max_flows: u32,
    pub pins: Pins,
    lock: PinLock,
    pin_changes: pins::Changes,
    pub is_published: bool,
    tables: Tables,
    counters: Hash<u64, RouteCounters>,
    /// The keys of `counters`, once they are known.
    counted: Option<BTreeSet<u64>>,
    /// Writes that failed or came after one that did. Their order matters, so none is skipped.
    backlog: VecDeque<Write>,
}

struct Tables {
    prefilter: PrefilterBitmap,
    destinations: Trie<Prefix, 20, Destination>,
    rules: Trie<RuleKey, 12, Rule>,
    next_hops: Trie<Prefix, 20, Address>,
    patterns: Trie<NameKey, 256, Pattern>,
    answers: Hash<AnswerKey, Answer>,
    sources: Hash<Prefix, Source>,
    exits: Hash<ExitKey, Exit>,
    uplinks: Hash<u32, Uplink>,
    node: Hash<u32, Node>,
    masquerade_addresses: Hash<Prefix, Address>,
    resolvers: Hash<Prefix, u32>,
    dns_situation: Array<MapData, Plain<Situation>>,
}

impl Datapath {
    /// Attaches nothing, so a failure leaves an earlier agent's datapath running.
    pub fn load(pins: &Pins, lock: PinLock, options: &Options) -> Result<Self> {
        anyhow::ensure!(
            !OBJECT.is_empty(),
            "this build has no eBPF programs; run `cargo xtask setup build`, and build it again"
        );
        pins.prepare()?;
        let stored_size = FlowTable::stored_size(pins)?;
        let max_flows = stored_size.unwrap_or(options.max_flows);
        let (skipped, liveness_socket) = (skipped_ports(), LivenessSocket::light()?);
        let settings = Plain(Settings {
            secret: rand::random(),
            tcp_idle_seconds: options.tcp_idle_seconds,
            udp_idle_seconds: options.udp_idle_seconds,
            slots: slots_for(max_flows),
            skipped_ports_first: *skipped.start(),
            skipped_ports_len: skipped.len() as u16,
            agent_port: liveness_socket.port()?,
            door_port: options.door_port.unwrap_or_default(),
            has_short_path: (!options.debug).into(),
            padding: 0,
        });
        let log_level: u8 = if options.debug { u8::MAX } else { 0 };

        let mut loader = EbpfLoader::new();
        // The programs read no kernel structure, and parsing the kernel's BTF costs megabytes.
        loader.btf(None);
        loader
            .override_global("SETTINGS", &settings, true)
            .override_global(aya_log::LEVEL, &log_level, true);
        loader
            .map_max_entries("FLOWS", slots_for(max_flows))
            .map_max_entries("FLOW_INDEX", 2 * max_flows + 64);
        let lru_sizes = lru::sizes(OBJECT)?;
        for (name, size) in &lru_sizes {
            loader.map_max_entries(name, *size);
        }

        for name in STORED_MAPS.into_iter().chain(KEPT_MAPS) {
            loader.map_pin_path(name, pins.path(name));
        }
        let mut ebpf = loader
            .load(OBJECT)
            .context(
                "cannot make the eBPF maps; the agent needs CAP_BPF, CAP_NET_ADMIN and CAP_PERFMON",
            )
            .map_err(features::explain)?;
        if stored_size.is_none() {
            FlowTable::initialise(pins, max_flows)?;
        }
        if options.debug {
            debug_log::forward(&mut ebpf)?;
        }
        let map = |name| duplicate(&ebpf, name);
        let tables = Tables {
            prefilter: PrefilterBitmap::new(map(".data.prefilter")?, stored_size.is_some())?,
            destinations: Trie::new(map("DESTINATIONS")?)?,
            rules: Trie::new(map("RULES")?)?,
            next_hops: Trie::new(map("NEXT_HOPS")?)?,
            patterns: Trie::new(map("PATTERNS")?)?,
            answers: Hash::new(map("ANSWERS")?)?,
            sources: Hash::new(map("SOURCES")?)?,
            exits: Hash::new(map("EXITS")?)?,
            uplinks: Hash::new(map("UPLINKS")?)?,
            node: Hash::new(map("NODE")?)?,
            masquerade_addresses: Hash::new(map("MASQUERADE_ADDRESSES")?)?,
            resolvers: Hash::new(map("RESOLVERS")?)?,
            dns_situation: map(".data.dns")?.try_into()?,
        };
        let handoffs = Handoffs::new(map("HANDOFFS")?)?;
        let syn_records = SynRecords::new(map("SYN_RECORDS")?)?;
        let tcp_invitations = Hash::new(map("TCP_INVITATIONS")?)?;
        let heartbeat = map("HEARTBEAT")?.try_into()?;
        let cilium = Cilium::new(pins, [map("CILIUM_CT4")?, map("CILIUM_CT6")?])?;
        let mut programs = Programs::load(ebpf)?;
        sys::page_out(OBJECT);
        Ok(Self {
            control: programs.control(&pins.path("staged-control"))?,
            programs,
            cilium,
            flows: FlowTable::open(pins)?,
            own_sockets: Inspector(pins).own_sockets()?,
            handoffs,
            syn_records,
            _liveness_socket: liveness_socket,
            heartbeat,
            tcp_invitations,
            max_flows,
            pins: pins.clone(),
            lock,
            pin_changes: pins::Changes::default(),
            is_published: false,
            tables,
            counters: Hash::new(pins.open("ROUTE_COUNTERS")?)?,
            counted: None,
            backlog: VecDeque::new(),
        })
    }

    pub fn gateway_tables(&mut self) -> Result<GatewayTables> {
        let control = programs::share(&mut self.control.0, &self.pins.path("staged-control"))?;
        GatewayTables::open(&self.pins, control)
    }

    /// Pods keep their generations, or their flows would be taken for those of pods that are gone.
    pub fn inherited_owners(&self) -> Result<Owners> {
        let mut owners = BTreeMap::new();
        let mut note = |address, ifindex, generation| {
            owners.insert(
                address,
                Owner {
                    ifindex,
                    generation,
                },
            );
        };
        self.flows.for_each(|_, flow| {
            if flow.original.side == side::POD {
                note(
                    flow.original.sender().ip(),
                    flow.origin.ifindex,
                    flow.origin.generation,
                );
            }
        })?;
        // Another release may have laid this table out differently; the flows then have to do.
        let sources = Inspector::open(&self.pins).and_then(|kernel| kernel.sources());
        for (key, source) in sources.unwrap_or_default() {
            note(key.ip(), key.ifindex(), source.generation);
        }
        Ok(Owners::resume(owners, rand::random()))
    }

    pub fn write(&mut self, writes: Vec<Write>) -> Result<()> {
        let last_used = (clock::now().as_nanos() / u128::from(USE_TICK)) as u32;
        self.backlog.extend(writes);
        self.tables.prefilter.prepare_for(&self.backlog)?;
        while let Some(write) = self.backlog.front() {
            let tables = &mut self.tables;
            match *write {
                Write::Rule(key, value) => tables.rules.write(key, value),
                // Writing an entry anew counts as a use, since it wipes the last one.
                Write::Destination(key, value) => tables
                    .destinations
                    .write(key, value.map(|it| Destination { last_used, ..it })),
                Write::Pattern(ref key, value) => tables.patterns.write(**key, value),
                Write::Answer(ref key, ref value) => {
                    tables.answers.write(**key, value.as_deref().copied())
                }
                Write::Source(key, value) => tables.sources.write(key, value),
                Write::Exit(key, value) => tables.exits.write(key, value),
                Write::NextHop(key, value) => tables.next_hops.write(key, value),
                Write::Uplink(key, value) => tables.uplinks.write(key, value),
                Write::Resolver(key, value) => tables.resolvers.write(key, value),
                Write::DnsSituation(value) => Ok(tables.dns_situation.set(0, Plain(value), 0)?),
                Write::Node(ref value) => tables.node.write(0, Some(**value)),
                Write::MasqueradeAddress(key, value) => {
                    tables.masquerade_addresses.write(key, value)
                }
            }
            .context("cannot write to the kernel's tables")?;
            self.backlog.pop_front();
        }
        self.backlog.shrink_to_fit();
        Ok(())
    }

    /// When a packet last looked up a name's address.
    pub fn last_use(&self, address: IpAddr) -> Result<Option<Duration>> {
        let found =
            self.tables
                .destinations
                .get(Prefix::host(0, family::of(address), address.into()))?;
        let tick = found.filter(|it| it.is_of_name != 0).map(|it| it.last_used);
        Ok(tick.map(|it| Duration::from_nanos((u64::from(it) + 1) * USE_TICK)))
    }

    /// Tells the programs that queries handed to the agent will be seen to.
    pub fn beat(&mut self, now: Duration) -> Result<()> {
        self.heartbeat.set(duty::LOOP, now.as_nanos() as u64, 0)?;
        if self.tables.prefilter.knows_all_flows() {
            self.heartbeat
                .set(duty::SOLE_OWNER, now.as_nanos() as u64, 0)?;
        }
        self.beat_for_relay(now)
    }

    pub fn beat_for_relay(&mut self, now: Duration) -> Result<()> {
        Ok(self.heartbeat.set(duty::RELAY, now.as_nanos() as u64, 0)?)
    }

    /// Leaves queries to the kernel's own answers, and the pins to the next agent.
    pub fn step_down(&mut self) -> Result<()> {
        self.heartbeat.set(duty::SOLE_OWNER, 0, 0)?;
        self.lock.release();
        Ok(self.heartbeat.set(duty::LOOP, 0, 0)?)
    }

    /// Has the next segment with each of these tuples reset, unless it belongs to a flow.
    pub fn refuse_connections(&mut self, tuples: &[Tuple]) -> Result<()> {
        self.tables.prefilter.list_pairs(tuples)?;
        let mut ended = Hash::new(self.pins.open("ENDED")?)?;
        tuples
            .iter()
            .try_for_each(|tuple| ended.write(*tuple, Some(0u64)))
    }

    /// Has the agent take the TCP connections between the two addresses of a `query`.
    pub fn invite_tcp(&mut self, query: Tuple, until: Duration) -> Result<()> {
        let key = Tuple {
            source_port: 0,
            protocol: protocol::TCP,
            side: 0,
            ..query
        };
        self.tcp_invitations
            .write(key, Some(until.as_nanos() as u64))
    }

    /// Keeps counters for just these routes.
    pub fn count_routes(&mut self, routes: &BTreeSet<u64>) -> Result<()> {
        // Taken, so that after a failed write the kernel is asked again.
        let counted = match self.counted.take() {
            Some(counted) => counted,
            None => self.counters.entries()?.iter().map(|it| it.0).collect(),
        };
        for route in counted.difference(routes) {
            self.counters.write(*route, None)?;
        }
        for route in routes.difference(&counted) {
            self.counters
                .write(*route, Some(RouteCounters::default()))?;
        }
        self.counted = Some(routes.clone());
        Ok(())
    }

    /// Call it just before these programs take the place of others.
    pub fn take_over_flows(&mut self) -> Result<()> {
        self.tables.prefilter.take_in_flows(&self.pins)
    }

    /// Call it once no other agent's program can be running. The programs then skip lookups that cannot succeed.
    pub fn become_sole_owner(&mut self) -> Result<()> {
        self.tables.prefilter.take_in_last_flows(&self.pins)
    }

    /// Makes these tables the ones that the CLI reads.
    pub fn publish(&mut self) -> Result<()> {
        // The old programs made flows for as long as they had a hook.
        self.take_over_flows()?;
        for name in DERIVED_MAPS {
            let map = self.programs.map(name)?;
            Pins::replace(&self.pins.path(name), |path| map.pin(path))?;
        }
        Pins::replace(&self.pins.path(CONTROL_PROGRAM), |path| {
            self.control.0.pin(path)
        })?;
        self.is_published = true;
        self.pins.remove_other_layouts()
    }

    /// Nothing is lost while this agent runs, but the next one and the CLI need the pins.
    pub fn restore_pins(&mut self) -> Result<()> {
        if !self.pin_changes.may_have_touched(&self.pins.directories()) {
            return Ok(());
        }
        self.pin_missing()
            .inspect_err(|_| self.pin_changes = pins::Changes::default())
    }

    fn pin_missing(&mut self) -> Result<()> {
        if !self.pins.links().exists() {
            self.pins.prepare()?;
        }
        let published = DERIVED_MAPS.into_iter().chain([CONTROL_PROGRAM]);
        let names = STORED_MAPS.into_iter().chain(KEPT_MAPS);
        for name in names.chain(published.filter(|_| self.is_published)) {
            let path = self.pins.path(name);
            if path.exists() {
                continue;
            }
            anyhow::ensure!(
                self.lock.try_take()?,
                "another agent has taken {}; stop one of the two",
                self.pins.root().display()
            );
            self.pins.prepare()?;
            if name == CONTROL_PROGRAM {
                Pins::replace(&path, |path| self.control.0.pin(path))?;
            } else {
                let map = self.programs.map(name)?;
                Pins::replace(&path, |path| map.pin(path))?;
            }
        }
        Ok(())
    }
}

/// A second handle on a map, which the loader goes on holding for later loads of a program.
fn duplicate(ebpf: &Ebpf, name: &str) -> Result<Map> {
    let Some(
        Map::Array(data)
        | Map::HashMap(data)
        | Map::LruHashMap(data)
        | Map::LpmTrie(data)
        | Map::ArrayOfMaps(data)
        | Map::RingBuf(data),
    ) = ebpf.map(name)
    else {
        anyhow::bail!("the programs have no table {name}");
    };
    Ok(Map::from_map_data(MapData::from_fd(
        data.fd().as_fd().try_clone_to_owned()?,
    )?)?)
}

/// The node's ephemeral ports, which flows stay off while enough others remain.
fn skipped_ports() -> RangeInclusive<u16> {
    let text = fs::read_to_string("/proc/sys/net/ipv4/ip_local_port_range").unwrap_or_default();
    let ports: Vec<u16> = text.split_whitespace().flat_map(str::parse).collect();
    let range = match ports[..] {
        [first, last] => first.max(FIRST_PORT as u16)..=last,
        _ => 32768..=60999,
    };
    if ALL_PORTS - range.len() as u32 >= FEWEST_PORTS {
        range
    } else {
        RangeInclusive::new(1, 0)
    }
}

/// Tells the programs which sockets are the agent's, so that a `from.host` route leaves them alone.
#[derive(Clone)]
pub struct OwnSockets(Arc<Mutex<Hash<u64, u8>>>);

impl OwnSockets {
    pub fn add(&self, socket: BorrowedFd<'_>) -> Result<()> {
        self.note(socket, socket_use::AGENT)
    }

    /// For one that follows the node's routing on a pod's behalf.
    pub fn add_for_pod(&self, socket: BorrowedFd<'_>) -> Result<()> {
        self.note(socket, socket_use::FOR_POD)
    }

    fn note(&self, socket: BorrowedFd<'_>, socket_use: u8) -> Result<()> {
        let cookie = rustix::net::sockopt::socket_cookie(socket)?;
        let mut map = byway_io::lock(&self.0);
        map.write(cookie, Some(socket_use))
    }
}
