//! ConfigMap manifests in a file.

use super::*;

const MANIFEST: &str = r#"apiVersion: v1
kind: Service
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: git
  namespace: byway
  labels: {byway/routes: "true"}
data:
  empty:
  r.yaml: |

    routes:
      - match: a.example
        via: t
"#;

#[test]
fn a_manifest_gives_what_its_configmap_would() {
    let text = "routes: {match: a.example, via: t}";
    let list = serde_json::json!({"kind": "List", "items": [
        {"kind": "Secret", "data": {"a": "b"}},
        {"kind": "ConfigMap", "data": {"r.yaml": text},
         "metadata": {"name": "git", "labels": {"byway/routes": "true"}}},
    ]});
    let expected = without_places(fresh(&[exits(), key("git", "r.yaml", text)]).config);
    for manifest in [MANIFEST.to_owned(), format!("{list:#}")] {
        let loaded = read(&manifest);
        assert_eq!(loaded.problems, []);
        assert_eq!(without_places(loaded.config), expected);
    }
}

#[test]
fn lines_are_counted_in_the_manifest() {
    let broken = MANIFEST.replace("via:", "vai:");
    assert_error(
        &read(&broken),
        "f, ConfigMap byway/git, key r.yaml, line 16: unknown field `vai`",
    );
    let quoted = MANIFEST.replace("empty:", r#"quoted: "\n\n\nrouets:""#);
    assert_error(
        &read(&quoted),
        "key quoted, line 11: unknown field `rouets`",
    );
}

#[test]
fn a_configmap_without_the_label_is_ignored_with_a_warning() {
    for (old, new) in [("byway/routes", "app"), ("\"true\"", "\"false\"")] {
        let loaded = read(&MANIFEST.replace(old, new));
        assert_eq!((errors(&loaded), standings(&loaded)), (vec![], vec![]));
        assert_eq!(codes(&loaded, Severity::Warning), [IGNORED_CONFIGMAP]);
    }
}

#[test]
fn a_broken_manifest_is_explained_and_keeps_its_routes() {
    let before = read(MANIFEST);
    for (old, new, part) in [
        ("r.yaml: |", "r.yaml:", "put `|` after"),
        ("\ndata:", "\ndta:", "did you mean `data`?"),
        (
            "kind: ConfigMap",
            "kind: Configmap",
            "write `kind: ConfigMap`",
        ),
        ("  name: git\n", "", "has no name"),
        ("\"true\"", "true", "not a string"),
        ("---\n", "", "duplicate key `kind`"),
        ("\"true\"}", "\"true\"", "not valid YAML"),
        ("a.example", "*.example", "line 15: an unquoted `*`"),
    ] {
        let after = load(
            &[exits(), file("f", &MANIFEST.replace(old, new))],
            &[],
            &before.last_good,
        );
        assert_error(&after, part);
        assert_eq!(
            after.config.routes[0].via, before.config.routes[0].via,
            "{new}"
        );
    }
}

#[test]
fn a_manifest_inside_a_configmap_is_an_error() {
    let loaded = fresh(&[exits(), key("outer", "k", MANIFEST)]);
    assert_code(&loaded, INVALID_MANIFEST);
    assert_eq!(standings(&loaded), []);
}
