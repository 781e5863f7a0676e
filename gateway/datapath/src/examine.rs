//! What the doctor asks of the kernel. None of it leaves anything behind.

use anyhow::Result;
use aya::EbpfLoader;
use bytemuck::Zeroable;
use byway_ebpf::{flow::slots_for, settings::Settings};

use crate::{
    OBJECT, Pins, Programs,
    hooks::is_gone,
    net::{ClassicTc, HookPoint},
    programs::TO_GATEWAY,
    tcx::{self, Occupant},
    typed::Plain,
};

/// Loads the hooks' programs with maps of their own, and neither pins nor attaches them.
pub fn try_loading() -> Result<()> {
    let slots = slots_for(1024);
    let settings = Plain(Settings {
        slots,
        has_short_path: 1,
        ..Settings::zeroed()
    });
    let ebpf = EbpfLoader::new()
        .btf(None)
        .override_global("SETTINGS", &settings, true)
        .override_global(aya_log::LEVEL, &0_u8, true)
        .map_max_entries("FLOWS", slots)
        .load(OBJECT)
        .map_err(|error| crate::features::explain(error.into()))?;
    Programs::load(ebpf)?.other_than(TO_GATEWAY, &[]).map(drop)
}

/// In the order in which they run. `None` if the interface has gone.
pub async fn occupants(
    pins: &Pins,
    classic: &ClassicTc<'_>,
    point: HookPoint,
) -> Result<Option<Vec<Occupant>>> {
    let mut occupants = match tcx::is_supported().then(|| tcx::occupants(pins, point)) {
        Some(Err(error)) if is_gone(&error) => return Ok(None),
        listed => listed.transpose()?.unwrap_or_default(),
    };
    let filters = classic.filters(point).await?;
    occupants.extend(filters.iter().map(|filter| match filter.is_ours {
        true => Occupant::Ours,
        false => Occupant::Filter {
            priority: filter.priority,
        },
    }));
    Ok(Some(occupants))
}
