//! Real resolvers, which follow their host's resolv.conf.

use std::{collections::BTreeSet, net::IpAddr};

use crate::lab::Host;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Client {
    Glibc,
    Musl,
    Go,
    Dig,
}

/// How getent and our two programs say that a lookup failed.
const NOT_FOUND: i32 = 2;

impl Client {
    pub const ALL: [Self; 4] = [Self::Glibc, Self::Musl, Self::Go, Self::Dig];

    /// The name's addresses in both families. Empty if the lookup fails.
    #[track_caller]
    pub fn lookup(self, host: &Host, name: &str) -> BTreeSet<IpAddr> {
        let (program, arguments): (_, &[&str]) = match self {
            Self::Glibc => ("getent", &["ahosts", name]),
            Self::Musl => ("lookup-musl", &[name]),
            Self::Go => ("lookup-go", &[name]),
            Self::Dig => ("dig", &["-r", "+search", "+short", name, "A", name, "AAAA"]),
        };
        let output = match host.command(program).args(arguments).output() {
            Ok(output) => output,
            Err(error) => panic!("cannot start {program}: {error}; run `cargo xtask setup dns`"),
        };
        assert!(
            matches!(output.status.code(), Some(0 | NOT_FOUND)),
            "{self:?}, looking up {name}: {output:?}"
        );
        let text = String::from_utf8_lossy(&output.stdout);
        let first_words = text.lines().filter_map(|line| line.split(' ').next());
        first_words.filter_map(|word| word.parse().ok()).collect()
    }
}
