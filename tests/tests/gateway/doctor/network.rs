//! The CNI's layout, MTUs, ranges and exits.

use super::*;

#[test]
fn layouts_that_byway_cannot_follow_are_named() {
    let lab = Lab::new(Bridged);
    let _pod = lab.pod();
    lab.node.ip("link set eth0 master cni0");
    let shared = ("warning cni", "bridge_shared", "");
    Diagnosis::of(&lab.byway(&[])).assert_is(&[shared]);

    let nowhere = ("error cni", "no_uplink", "");
    Diagnosis::of(&Byway::on(&lab.host("bare"), &lab, &[])).assert_is(&[nowhere]);
}

#[test]
fn an_mtu_that_the_cni_took_from_the_tunnel_is_told_from_an_overlays() {
    let mut scene = Scene::new(Routed, WireGuard);
    let node = scene.lab.node.clone();
    node.ip("link set pod2 mtu 1280");
    let taken = |words| ("warning mtu", "pod_mtu_lowered", words);
    // Before any route names the tunnel.
    Diagnosis::of(&scene.byway).assert_is(&[taken("taken it from exit0, which has 1280")]);

    let to_v4 = one_exit("", "  - {match: 100.64.0.0/16, via: tunnel}\n");
    scene = scene.start(&format!("cluster: 10.244.0.0/16\n{to_v4}"));
    let diagnosis = |pod: u32, tunnel: u32| {
        node.ip(&format!(
            "link set pod2 mtu {pod}\nlink set exit0 mtu {tunnel}"
        ));
        Diagnosis::of(&scene.byway)
    };
    diagnosis(1370, 1420).assert_is(&[taken("pods have the MTU 1370 though eth0 has 1500")]);
    diagnosis(1450, 1280).assert_is(&[]);
    diagnosis(1420, 1420).assert_is(&[]);
    diagnosis(1500, 1440).assert_is(&[]);
    diagnosis(1500, 1441).assert_is(&[("warning mtu", "tunnel_mtu_too_high", "1420 or less")]);
    // The cluster itself runs over the tunnel.
    node.ip("route add 10.244.2.0/24 dev exit0");
    diagnosis(1280, 1280).assert_is(&[]);
}

#[test]
fn the_setting_is_named_for_a_cni_that_takes_after_a_tunnel() {
    let scene = Scene::new(Routed, WireGuard);
    let node = &scene.lab.node;
    let diagnosis = |commands: &str| {
        node.ip(commands);
        Diagnosis::of(&scene.byway)
    };
    diagnosis("link add cilium_host type veth peer name cilium_net")
        .assert_is(&[])
        .assert_says("skipped tunnels", "`MTU: 1500`");
    diagnosis("link set cilium_host mtu 1280\nlink set pod2 mtu 1280").assert_is(&[(
        "warning tunnels",
        "pod_mtu_lowered",
        "`devices: eth0`",
    )]);

    let setting = "IP_AUTODETECTION_METHOD=kubernetes-internal-ip";
    diagnosis("link delete cilium_host\nlink set pod2 mtu 1500")
        .assert_says("ok tunnels", "no sign");
    diagnosis("link add cali1 type veth peer name unused")
        .assert_is(&[])
        .assert_says("skipped tunnels", setting);
    let vxlan =
        |local| format!("link add vxlan.calico type vxlan id 4096 dstport 4789 local {local}");
    // On an interface that is older than the tunnel, which is not Calico's default choice.
    let older = NODE.sibling(77).v4;
    node.ip(&format!("address add {older} dev lo"));
    diagnosis(&vxlan(older)).assert_says("ok tunnels", "no sign");
    node.ip("link delete vxlan.calico");
    diagnosis(&vxlan(scene.exit.address.v4)).assert_is(&[(
        "warning tunnels",
        "cni_tunnel_address",
        setting,
    )]);
    diagnosis("link set exit0 down\nlink set exit0 name cni-exit0")
        .assert_says("ok tunnels", "no sign");
}

#[test]
fn overlapping_ranges_are_named_with_their_route() {
    let scene = Scene::new(Bridged, Ethernet).flags(&["--virtual-pool", "172.20.0.0/24"]);
    let node = scene.lab.node.clone();
    let routes = "  - {name: own, match: 10.244.1.128/25, via: tunnel}
  - {name: wide, match: 10.244.0.0/15, via: tunnel}
  - {name: careful, match: 10.240.0.0/13, except: 10.244.0.0/16, via: tunnel}
  - {name: hole, match: 10.244.1.7, via: direct}
  - {name: dead, match: 100.64.0.7, via: tunnel}\n";
    node.ip("route add blackhole 100.64.0.0/24");
    let found = Diagnosis::of_config(&scene.byway, &one_exit("", routes));
    found.assert_is(&[
        (
            "error ranges",
            "match_never_captured",
            "10.244.1.128/25 lies in 10.244.1.0/24",
        ),
        ("warning ranges", "match_covers_pods", ""),
        ("warning ranges", "blackhole_route", ""),
    ]);
    assert_eq!(found.problems()[0].line, Some(4));

    let routes = "  - {name: wide, match: 10.244.0.0/15, via: tunnel}
  - {match: git.example.com, address: virtual, via: tunnel}\n";
    scene.lab.dns.set("git.example.com", &[PUBLIC.v4.into()]);
    let scene = scene.start(&format!("cluster: 10.244.0.0/16\n{}", one_exit("", routes)));
    wait_for_diagnosis(&scene.byway, &[]);
    // As a tailnet's subnet route is added. In the main table, the pods' longer prefix would win.
    node.ip("route add 10.0.0.0/8 dev exit0");
    wait_for_diagnosis(&scene.byway, &[]);
    node.ip("route add 10.0.0.0/8 dev exit0 table 52\nroute add 172.20.0.0/16 via 192.0.2.1");
    wait_for_diagnosis(
        &scene.byway,
        &[
            (
                "warning ranges",
                "tunnel_route_overlap",
                "10.0.0.0/8 into exit0, which overlaps 10.244.1.0/24",
            ),
            (
                "warning ranges",
                "virtual_pool_overlap",
                "172.20.0.0/24, which overlaps 172.20.0.0/16",
            ),
        ],
    );
}

#[test]
fn exits_are_judged_by_their_devices_and_then_by_the_agent() {
    let scene = Scene::new(Routed, Ethernet);
    let node = scene.lab.node.clone();
    let before = "exits:
  absent: {interface: tailscale0}
  corp: {proxy: 'http://198.51.100.7:3128'}
routes:
  - {match: 100.64.0.7, via: [absent, corp]}
  - {match: 100.64.0.8, via: absent, prots: 22}\n";
    Diagnosis::of_config(&scene.byway, before)
        .assert_is(&[
            ("error exits", "interface_missing", "start the tunnel"),
            ("warning config", "route_rejects", ""),
            ("error config", "unknown_field", "did you mean `ports`"),
        ])
        .assert_says("skipped exits", "only an agent can try corp");

    let routes = "  - {name: both, match: [100.64.0.7, 'fd7a:115c:a1e0::7'], via: tunnel}\n";
    let scene = scene.start(&one_exit("probe: '100.64.0.7:80'", routes));
    wait_for_diagnosis(&scene.byway, &[]);
    node.ip(&format!(
        "address delete {}/64 dev exit0",
        scene.exit.address.v6
    ));
    let one_family = (
        "warning exits",
        "exit_lacks_family",
        "none of its exits has an IPv6 address",
    );
    wait_for_diagnosis(&scene.byway, &[one_family]);
    scene
        .byway
        .apply(&one_exit("probe: '100.64.0.7:81'", routes));
    wait_for_diagnosis(&scene.byway, &[("error exits", "probe_failed", "")]);
}
