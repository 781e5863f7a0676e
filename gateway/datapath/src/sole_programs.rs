//! Telling the programs whether they are the only ones on the node that make flows.
//!
//! Only then may they believe their own filter of the addresses that have had one.

use anyhow::Result;
use aya::maps::{Array, Map, MapData};

/// Dropping it withdraws the claim, since an earlier release may come next and would not.
pub struct SolePrograms {
    map: Array<MapData, u64>,
    id: u64,
    pub is_claimed: bool,
}

impl SolePrograms {
    pub fn new(map: Map, id: u64) -> Result<Self> {
        Ok(Self {
            map: map.try_into()?,
            id,
            is_claimed: false,
        })
    }

    pub fn claim(&mut self) -> Result<()> {
        self.map.set(0, self.id, 0)?;
        self.is_claimed = true;
        Ok(())
    }

    /// Ends any agent's claim.
    pub fn clear(&mut self) -> Result<()> {
        self.is_claimed = false;
        Ok(self.map.set(0, 0, 0)?)
    }
}

impl Drop for SolePrograms {
    fn drop(&mut self) {
        if self.is_claimed {
            let _ = self.clear();
        }
    }
}
