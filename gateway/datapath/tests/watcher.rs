//! The watcher's view of a real kernel, in a network namespace of the test's own. It needs root.

use std::{
    io::Write,
    process::{Child, Command, Stdio},
};

use byway_datapath::net::{Netlink, Watcher};

fn enter_new_namespace() {
    // SAFETY: it takes a plain number, and moves only this thread and what that starts.
    let status = unsafe { libc::unshare(libc::CLONE_NEWNET) };
    assert_eq!(status, 0, "this test needs root");
    ip(
        "link add one up type veth peer name one1\nlink add two up type veth peer name two1\nlink set one1 up\nlink set two1 up",
    );
    ip("address add 192.0.2.2/24 dev one\naddress add 198.51.100.2/24 dev two");
}

fn start_ip(lines: String) -> Child {
    let mut ip = Command::new("ip")
        .args(["-batch", "-"])
        .stdin(Stdio::piped())
        .spawn()
        .unwrap();
    let mut input = ip.stdin.take().unwrap();
    std::thread::spawn(move || writeln!(input, "{lines}"));
    ip
}

fn ip(lines: &str) {
    assert!(
        start_ip(lines.to_owned()).wait().unwrap().success(),
        "{lines}"
    );
}

#[tokio::test]
async fn its_routes_are_those_of_a_full_dump_after_every_kind_of_change() {
    enter_new_namespace();
    let (netlink, mut watcher) = (Netlink::connect().unwrap(), Watcher::subscribe().unwrap());
    let flood: Vec<_> = (0..4000)
        .map(|it| format!("route add 10.9.{}.{} dev two", it / 256, it % 256))
        .collect();
    let mut before = watcher.read(&netlink).await.unwrap().routes;
    for change in [
        "route add default via 192.0.2.1\nroute add blackhole 10.1.0.0/16\nroute add throw 10.2.0.0/16 table 52",
        "route replace default via 198.51.100.1",
        "route add 10.3.0.0/16 nexthop via 192.0.2.1 nexthop via 198.51.100.1",
        "route del default\nroute del blackhole 10.1.0.0/16",
        "address add 2001:db8::2/64 dev one nodad\nroute add 2001:db8:1::/64 via 2001:db8::7",
        "route append 2001:db8:1::/64 via 2001:db8::8",
        "route del 2001:db8:1::/64 via 2001:db8::7",
        "route add 10.4.0.0/16 dev two src 192.0.2.2\nroute add 10.5.0.0/16 via 192.0.2.1",
        // The kernel announces none of the IPv4 routes that go with these.
        "address del 192.0.2.2/24 dev one",
        "link set two down",
        "link set two up\nnexthop add id 1 via 198.51.100.1 dev two\nroute add 10.6.0.0/16 nhid 1",
        "nexthop del id 1",
        // More than the socket holds.
        &flood.join("\n"),
        "link del two",
    ] {
        ip(change);
        watcher.changed().await.unwrap();
        let (seen, dumped) = (
            watcher.read(&netlink).await.unwrap(),
            netlink.network().await.unwrap(),
        );
        // IPv6's link-local routes come when the kernel gets round to them.
        let [seen, dumped] = [seen, dumped].map(|mut it| {
            it.routes
                .retain(|route| !route.prefix.to_string().starts_with("fe80:"));
            (it.routes, it.dead_ends, it.tailscale_routes)
        });
        assert_eq!(seen, dumped, "after {change:.80}");
        assert_ne!(
            std::mem::replace(&mut before, seen.0),
            before,
            "{change:.80} changed nothing"
        );
    }
}

#[tokio::test]
async fn a_dump_that_a_change_interrupts_is_not_believed() {
    enter_new_namespace();
    // Several datagrams of addresses, of which those that come and go are in the first.
    let lasting: Vec<_> = (0..3000)
        .map(|it| format!("address add 10.8.{}.{}/32 dev one", it / 256, it % 256))
        .collect();
    ip(&lasting.join("\n"));
    let netlink = Netlink::connect().unwrap();
    let count = async || {
        let network = netlink.network().await.ok()?;
        Some(
            network
                .own_addresses()
                .filter(|it| it.to_string().starts_with("10.8."))
                .collect::<std::collections::BTreeSet<_>>()
                .len(),
        )
    };
    let churn = "address add 10.7.0.1/32 dev one scope host\naddress del 10.7.0.1/32 dev one\n";
    let mut churn = start_ip(churn.repeat(3000));
    while churn.try_wait().unwrap().is_none() {
        // It may give up, but must never lack an address.
        assert!(matches!(count().await, None | Some(3000)));
    }
    assert_eq!(count().await, Some(3000));
}
