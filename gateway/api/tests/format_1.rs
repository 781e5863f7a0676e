//! `format-1/` is a state directory that release 69f082b wrote, run against a real API server. It has
//! a name with a virtual IP, a team's route, a pod, and each kind of exit. Never edit it.

use std::{fs, path::PathBuf};

use byway_api::{
    basis::{Bounds, Definitions},
    relay::Stats,
    report::{Report, Setup},
    stored::{FILES, NodeChanges, Stored},
    views::RouteLabel,
};
use byway_config::{ExitKind, LastGood};
use byway_core::{
    cluster::{Announced, ClusterView},
    endpoints::identity::Identities,
    exits::Health,
    names::{Leases, Names},
};
use serde_json::{Value, json};

fn directory() -> PathBuf {
    [env!("CARGO_MANIFEST_DIR"), "tests/format-1"]
        .iter()
        .collect()
}

fn json_in(file: &str) -> Value {
    serde_json::from_slice(&fs::read(directory().join(file)).expect(file)).expect(file)
}

fn read<T: Stored>() -> T {
    serde_json::from_value(json_in(T::FILE)).expect(T::FILE)
}

/// In last-good.json. They guided a guess at which route a broken entry was, and hold no route.
const UNUSED_HINTS: [&str; 2] = ["fallbacks", "never_good"];

/// `new` may have more fields.
fn assert_kept(old: &Value, new: &Value, path: &str) {
    match (old, new) {
        (Value::Object(old), Value::Object(new)) => {
            for (key, old) in old.iter().filter(|it| !UNUSED_HINTS.contains(&&**it.0)) {
                let path = format!("{path}/{key}");
                assert_kept(old, new.get(key).expect(&path), &path);
            }
        }
        (Value::Array(old), Value::Array(new)) if old.len() == new.len() => {
            for (old, new) in old.iter().zip(new) {
                assert_kept(old, new, path);
            }
        }
        _ => assert_eq!(old, new, "{path}"),
    }
}

fn rewritten<T: Stored>() -> &'static str {
    assert_kept(&json_in(T::FILE), &json!(read::<T>()), T::FILE);
    T::FILE
}

#[test]
fn every_file_is_written_back_with_all_that_it_held() {
    let checked = [
        rewritten::<Announced>(),
        rewritten::<Bounds>(),
        rewritten::<ClusterView>(),
        rewritten::<Definitions>(),
        rewritten::<Health>(),
        rewritten::<Identities>(),
        rewritten::<LastGood>(),
        rewritten::<Leases>(),
        rewritten::<Names>(),
        rewritten::<NodeChanges>(),
        rewritten::<Report>(),
        rewritten::<Setup>(),
        rewritten::<Stats>(),
    ];
    for entry in fs::read_dir(directory()).unwrap() {
        let file = entry.unwrap().file_name().into_string().unwrap();
        assert!(checked.contains(&&*file) || file == "routes.json", "{file}");
        assert!(FILES.contains(&&*file), "`cleanup` would leave {file}");
    }
}

#[test]
fn routes_json_holds_nothing_that_the_other_files_lack() {
    let Definitions { routes, exits, .. } = read();
    let routes: Vec<_> = routes.iter().map(RouteLabel::from).collect();
    let exits = exits.iter().map(|(name, exit)| {
        json!({
            "name": name,
            "interface": exit.device().unwrap_or_default(),
            "proxy": exit.proxy().map(ToString::to_string),
            "exclusive": exit.exclusive,
            "place": exit.place,
        })
    });
    let mut old = json_in("routes.json");
    let cluster = old.as_object_mut().unwrap().remove("cluster").unwrap();
    let derived = json!({"routes": routes, "exits": Vec::from_iter(exits)});
    assert_kept(&old, &derived, "routes.json");
    let last_good = json!(read::<LastGood>()).to_string();
    assert!(last_good.contains(&cluster.to_string()));
}

#[test]
fn each_kind_of_exit_is_known_with_why_it_was_down() {
    let (Definitions { exits, .. }, health) = (read(), read::<Health>());
    assert!(matches!(exits["absent"].kind, ExitKind::Interface(_)));
    assert!(matches!(exits["office"].kind, ExitKind::WireGuard { .. }));
    assert!(matches!(exits["corp"].kind, ExitKind::Proxy(_)));
    let stored = json_in("exits.json");
    for name in exits.keys() {
        let why_down = health.why_down(name).map(|it| it.text());
        assert_eq!(why_down.is_none(), name == "tunnel");
        assert_eq!(json!(why_down), stored["exits"][name]["why_down"]);
    }
}
