//! A set of addresses that answers in logarithmic time.

use std::net::IpAddr;

use ipnet::IpNet;

/// Sorted spans that neither overlap nor touch.
pub struct Ranges(Vec<(IpAddr, IpAddr)>);

impl FromIterator<IpNet> for Ranges {
    fn from_iter<I: IntoIterator<Item = IpNet>>(nets: I) -> Self {
        let mut spans: Vec<_> = nets
            .into_iter()
            .map(|net| (net.network(), net.broadcast()))
            .collect();
        spans.sort_unstable();
        spans.dedup_by(|(first, last), (_, earlier_last)| {
            let joins = first <= earlier_last || Some(*first) == successor(*earlier_last);
            if joins {
                *earlier_last = (*last).max(*earlier_last);
            }
            joins
        });
        Self(spans)
    }
}

impl Ranges {
    /// Whether all of `net` is in the set.
    pub fn cover(&self, net: IpNet) -> bool {
        self.first_reaching(net)
            .is_some_and(|(first, last)| first <= net.network() && net.broadcast() <= last)
    }

    pub fn overlap(&self, net: IpNet) -> bool {
        self.first_reaching(net)
            .is_some_and(|(first, _)| first <= net.broadcast())
    }

    fn first_reaching(&self, net: IpNet) -> Option<(IpAddr, IpAddr)> {
        let start = net.network();
        self.0
            .get(self.0.partition_point(|(_, last)| *last < start))
            .copied()
    }
}

fn successor(address: IpAddr) -> Option<IpAddr> {
    Some(match address {
        IpAddr::V4(address) => IpAddr::V4(address.to_bits().checked_add(1)?.into()),
        IpAddr::V6(address) => IpAddr::V6(address.to_bits().checked_add(1)?.into()),
    })
}
