//! The floor: byway's topology, with the programs of `tests/floor` in its place.

use std::net::IpAddr;

use aya::{
    Ebpf, EbpfLoader,
    maps::HashMap,
    programs::{SchedClassifier, TcAttachType},
};
use byway_floor::{Target, Words};
use byway_tests::lab::{Dual, Host, Pod};

const OBJECT: &[u8] = aya::include_bytes_aligned!(concat!(env!("OUT_DIR"), "/floor"));

#[repr(transparent)]
#[derive(Clone, Copy)]
struct Value(Target);

// SAFETY: a `Target` is words with no padding.
unsafe impl aya::Pod for Value {}

/// The device `tunnel` of `node` has the address `own`, and leads to `next_hop`. Dropping the result detaches it.
pub fn attach(node: &Host, pod: &Pod, own: Dual, next_hop: Dual) -> Ebpf {
    let mut ebpf = EbpfLoader::new()
        .btf(None)
        .load(OBJECT)
        .expect("the floor's maps");
    let (tunnel, veth) = (node.index_of("tunnel"), node.index_of(&pod.interface));
    for (old, new, ifindex) in [(pod.address, own, tunnel), (own, pod.address, veth)] {
        let target = |family: usize, number: i32| {
            let [a, b, c, d] = words(next_hop.both()[family]);
            let (address, neighbour) = (
                words(new.both()[family]),
                [number.cast_unsigned(), a, b, c, d],
            );
            Value(Target {
                address,
                ifindex,
                neighbour,
            })
        };
        insert(
            &mut ebpf,
            "V4",
            words(old.v4.into())[0],
            target(0, libc::AF_INET),
        );
        insert(
            &mut ebpf,
            "V6",
            words(old.v6.into()),
            target(1, libc::AF_INET6),
        );
    }
    for (name, device) in [("floor_back", "tunnel"), ("floor_out", &pod.interface)] {
        let program: &mut SchedClassifier =
            ebpf.program_mut(name).expect(name).try_into().expect(name);
        program.load().expect(name);
        node.enter(|| program.attach(device, TcAttachType::Ingress))
            .expect(name);
    }
    ebpf
}

fn insert<Key: aya::Pod>(ebpf: &mut Ebpf, name: &str, key: Key, value: Value) {
    let mut map = HashMap::try_from(ebpf.map_mut(name).expect(name)).expect(name);
    map.insert(key, value, 0).expect(name);
}

fn words(address: IpAddr) -> Words {
    match address {
        IpAddr::V4(address) => [address.to_bits().to_be(), 0, 0, 0],
        IpAddr::V6(address) => {
            [96, 64, 32, 0].map(|shift| ((address.to_bits() >> shift) as u32).to_be())
        }
    }
}
