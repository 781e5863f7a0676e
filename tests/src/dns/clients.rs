//! Real resolvers, which follow their host's resolv.conf.

use std::{collections::BTreeSet, net::IpAddr};

use crate::lab::Host;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Client {
    Glibc,
    Musl,
    Go,
    Dig,
    CAres,
}

/// How getent and our two programs say that a lookup failed.
const NOT_FOUND: i32 = 2;

impl Client {
    pub const ALL: [Self; 5] = [Self::Glibc, Self::Musl, Self::Go, Self::Dig, Self::CAres];

    /// The name's addresses in both families. Empty if the lookup fails.
    #[track_caller]
    pub fn lookup(self, host: &Host, name: &str) -> BTreeSet<IpAddr> {
        let (program, arguments): (_, &[&str]) = match self {
            Self::Glibc => ("getent", &["ahosts", name]),
            Self::Musl => ("lookup-musl", &[name]),
            Self::Go => ("lookup-go", &[name]),
            Self::Dig => ("dig", &["-r", "+search", "+short", name, "A", name, "AAAA"]),
            Self::CAres => ("ahost", &["-t", "u", name]),
        };
        let output = match host.command(program).args(arguments).output() {
            Ok(output) => output,
            Err(error) => panic!("cannot start {program}: {error}; run `cargo xtask setup dns`"),
        };
        assert!(
            matches!(
                (self, output.status.code()),
                (_, Some(0 | NOT_FOUND)) | (Self::CAres, Some(1))
            ),
            "{self:?}, looking up {name}: {output:?}"
        );
        let text = String::from_utf8_lossy(&output.stdout);
        text.split_whitespace()
            .filter_map(|word| word.parse().ok())
            .collect()
    }
}
