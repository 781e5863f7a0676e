use std::collections::{BTreeMap, BTreeSet};

use base64::{Engine, prelude::BASE64_STANDARD};
use byway_config::{SecretSource, problem::Problem};
use byway_core::{
    codes,
    exits::wireguard::{Demand, Demands, Held, Holder, Holders, Key, KeyId, Pool},
};

use crate::{file, key};

fn source() -> SecretSource {
    SecretSource::Secret("pool".to_owned())
}

/// So that `file(n)` has `KeyId(n)`, if its key was clamped.
fn id_of(key: &Key) -> KeyId {
    let bytes = key.expose();
    KeyId(u128::from(bytes[1]) + u128::from(bytes[0] & 7) * 1000)
}

#[allow(clippy::result_large_err)]
fn read(source: &SecretSource, files: &[(&str, &str)]) -> Result<Pool, Problem> {
    let files = files.iter().map(|(name, text)| (*name, text.as_bytes()));
    Pool::read(source, files, id_of)
}

fn pool(files: &[(&str, &str)]) -> Pool {
    read(&source(), files).unwrap()
}

fn held(key: u128, file: Option<&str>) -> Held {
    let (key, file) = (KeyId(key), file.map(String::from));
    Held { key, file }
}

fn offering(keys: impl IntoIterator<Item = u128>) -> Demand {
    Demand {
        offered: keys.into_iter().map(KeyId).collect(),
        is_whole: true,
        ..Demand::default()
    }
}

fn demands<const N: usize>(all: [(&str, Demand); N]) -> Demands {
    Demands(all.map(|(exit, it)| (exit.to_owned(), it)).into())
}

fn holders(all: &[(u128, &str)]) -> Holders {
    let holder = |exit: &str| Holder {
        exit: exit.to_owned(),
        ..Holder::default()
    };
    (all.iter().map(|(key, exit)| (KeyId(*key), holder(exit)))).collect()
}

#[test]
fn one_key_in_two_files_is_offered_once_however_it_is_spelt() {
    let mut same = [1; 32];
    (same[0], same[31]) = (7, 0x81);
    let respelt = file(1).replace(&key(1), &BASE64_STANDARD.encode(same));
    let pool = pool(&[("a", &file(1)), ("b", &respelt), ("c", &file(2))]);
    assert_eq!(pool.demand(None), offering([1, 2]));
    let warning = &pool.warnings(None)[0];
    assert_eq!(warning.code, codes::WIREGUARD_DUPLICATE_KEY);
    assert!(
        warning
            .message
            .starts_with("b in Secret pool has the same key as a")
    );
}

#[test]
fn a_broken_file_keeps_its_key_in_use_and_a_removed_one_does_not() {
    let pool = pool(&[("a", "[Interface]\nPrivateKey = oops"), ("b", &file(2))]);
    for held in [held(1, Some("a")), held(1, None)] {
        let demand = pool.demand(Some(&held));
        assert_eq!(
            (demand.offered, demand.is_whole),
            ([KeyId(1)].into(), false)
        );
        let warnings = pool.warnings(Some(&held));
        assert_eq!(warnings.len(), 1);
        assert_eq!(warnings[0].code, codes::SECRET_OUTDATED);
        assert!(warnings[0].message.contains("a in Secret pool, line 2:"));
    }
    assert_eq!(
        pool.demand(Some(&held(1, Some("gone")))).offered,
        [KeyId(2)].into()
    );
}

#[test]
fn a_pool_with_no_key_says_why_and_many_flaws_are_counted() {
    let empty = pool(&[]).emptiness(&source()).unwrap();
    assert_eq!(empty.code, codes::WIREGUARD_POOL_EXHAUSTED);
    let broken = pool(&["a", "b", "c", "d", "e"].map(|name| (name, "")));
    assert!(
        broken
            .emptiness(&source())
            .unwrap()
            .message
            .contains("a in Secret pool, line 1")
    );
    assert_eq!(
        broken.warnings(None)[3].message,
        "2 more of its files cannot be used"
    );
    assert_eq!(pool(&[("a", &file(1))]).emptiness(&source()), None);
}

#[test]
fn a_directory_is_no_pool_since_nothing_shares_it_out() {
    let directory = SecretSource::File("/etc/wg".to_owned());
    let one = read(&directory, &[("a.conf", &file(1))]).unwrap();
    assert_eq!(one.entry(KeyId(1)).unwrap().place, "/etc/wg/a.conf");
    let two = read(&directory, &[("a.conf", &file(1)), ("b.conf", &file(2))]);
    assert!(two.unwrap_err().text().contains("this node's file"));
}

#[test]
fn dns_is_pointed_at_resolver_until_the_exit_has_one() {
    let pool = pool(&[("a", &file(1).replace("[Peer]", "DNS = 10.0.0.1\n[Peer]"))]);
    let entry = pool.entry(KeyId(1)).unwrap();
    assert!(
        entry.warnings(false)[0]
            .message
            .ends_with("`resolver: 10.0.0.1`")
    );
    assert_eq!(entry.warnings(true), []);
}

#[test]
fn a_node_asks_first_for_what_it_has_had() {
    let pool = pool(&[("a", &file(1)), ("b", &file(2)), ("c", &file(3))]);
    let preferred = |held: Option<Held>, own: &[(u128, &str)]| -> Vec<u128> {
        let all = demands([("x", pool.demand(held.as_ref())), ("y", offering([]))]);
        let keys = all.preferred("x", &holders(own), &BTreeMap::new());
        keys.iter().map(|key| key.0).collect()
    };
    assert_eq!(
        preferred(Some(held(3, None)), &[(1, "x")]),
        [3, 1],
        "a restart"
    );
    assert_eq!(preferred(None, &[(1, "y"), (2, "x")]), [2], "a reboot");
    assert_eq!(
        preferred(Some(held(9, Some("b"))), &[(9, "x")]),
        [2],
        "a rotation"
    );
    assert_eq!(preferred(None, &[(3, "old-name")]), [3], "a renamed exit");
}

#[test]
fn two_exits_of_one_node_never_get_one_key() {
    let other = Demand {
        in_use: Some(KeyId(1)),
        ..offering(1..=4)
    };
    let all = demands([("x", offering(1..=4)), ("y", other)]);
    let granted = [("y".to_owned(), KeyId(2))].into();
    assert_eq!(
        all.free("x", "n", &holders(&[(3, "x")]), &granted),
        [KeyId(4)]
    );
    assert_eq!(
        all.preferred("x", &holders(&[(1, "x"), (2, "x")]), &granted),
        []
    );
}

#[test]
fn nodes_that_start_together_go_for_different_keys() {
    let hashes = (1..=500u128).map(|n| n.wrapping_mul(0x9e37_79b9_7f4a_7c15_f39c_c060_5ced_c835));
    let all = demands([("x", offering(hashes))]);
    let first_choice =
        |n| all.free("x", &format!("node-{n}"), &Holders::new(), &BTreeMap::new())[0];
    let chosen: BTreeSet<KeyId> = (0..200).map(first_choice).collect();
    // Random choices would give about 165.
    assert!(chosen.len() > 140, "{}", chosen.len());
}

#[test]
fn a_lease_is_kept_while_its_exit_may_want_it() {
    let can_spare = |all: Demands, grant: Option<u128>| {
        let granted = grant.map(|key| ("x".to_owned(), KeyId(key)));
        let own = holders(&[(1, "x")]);
        all.can_spare(KeyId(1), &own[&KeyId(1)], &granted.into_iter().collect())
    };
    let using = Demand::of_unread_pool(Some(&held(1, None)));
    assert!(!can_spare(demands([("x", offering([1]))]), Some(1)));
    assert!(!can_spare(demands([("x", using)]), Some(2)));
    assert!(!can_spare(
        demands([("x", Demand::of_unread_pool(None))]),
        None
    ));
    assert!(can_spare(demands([("x", offering([2]))]), Some(2)));
    assert!(can_spare(demands([("x", offering([]))]), None));
    assert!(can_spare(demands([]), None));
}
