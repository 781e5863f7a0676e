//! The AWS CNI's SNAT rule names no source and no device, so it also rewrites the agent's own packets.

use crate::scene::*;

#[test]
fn probes_an_exits_resolver_and_the_explicit_proxy_keep_the_exits_address() {
    for probe in [PRIVATE.at(V4, PORT).to_string(), PRIVATE.v4.to_string()] {
        let scene = scene(Routed, WireGuard);
        scene.lab.node.nft(&format!(
            "table ip aws {{
                chain postrouting {{
                    type nat hook postrouting priority srcnat
                    ip daddr != {} fib daddr type != local snat to {} fully-random
                }}
            }}",
            POD_NET.v4, NODE.v4
        ));
        let inside = Dns::start(&scene.exit.servers, PRIVATE.sibling(53).at(V4, 53));
        inside.set("db.corp.example.com", &[PRIVATE.v4.into()]);
        let probed = arrivals(&scene.exit.servers, PRIVATE, "");
        let scene = scene.start(&format!(
            "exits: {{tunnel: {{interface: exit0, resolver: 100.64.0.53, probe: '{probe}'}}}}
routes: [{{match: '*.corp.example.com', door: true, via: tunnel}}]"
        ));
        // The tunnel's far end drops any other source, and 1.7 s with no answer take an exit down.
        wait_until("the server has had some probes", || probed.packets() >= 4);
        assert!(scene.byway.exits()[0].up);

        let seen = socks(&scene.pod, "db.corp.example.com", PORT).unwrap().seen;
        assert_eq!(seen.from.ip(), scene.exit.address.of(V4));
        assert!(inside.queries_for("db.corp.example.com") > 0);
        scene.assert_no_leak();
    }
}
