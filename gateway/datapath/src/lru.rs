//! The sizes of the LRU maps on this machine.

use anyhow::{Context, Result};
use aya_obj::{Object, generated::bpf_map_type::BPF_MAP_TYPE_LRU_HASH};

/// The kernel sets this many free entries aside for each CPU, and evicts while they lie unused.
const KEPT_PER_CPU: u32 = 128;

/// By name. Each map then holds as many entries as its definition says.
pub fn sizes(programs: &[u8]) -> Result<Vec<(String, u32)>> {
    let cpus = aya::util::online_cpus().map_err(|(_, error)| error);
    let spare = KEPT_PER_CPU * cpus.context("cannot count the CPUs")?.len() as u32;
    let maps = Object::parse(programs)?.maps.into_iter();
    let lru = maps.filter(|(_, map)| map.map_type() == BPF_MAP_TYPE_LRU_HASH as u32);
    Ok(lru
        .map(|(name, map)| (name, map.max_entries() + spare))
        .collect())
}
