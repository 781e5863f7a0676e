//! Cargo keeps the crates in layers. This does the same for the top-level modules inside each.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::{Path, PathBuf},
};

use syn::{ItemMod, ItemUse, UseTree, visit::Visit};

/// The paths that a file names outside its tests, with how many modules deep each is written.
#[derive(Default)]
struct Paths {
    found: Vec<(Vec<String>, usize)>,
    depth: usize,
}

impl Paths {
    fn add(&mut self, mut prefix: Vec<String>, tree: &UseTree) {
        match tree {
            UseTree::Path(it) => {
                prefix.push(it.ident.to_string());
                return self.add(prefix, &it.tree);
            }
            UseTree::Group(it) => {
                return it.items.iter().for_each(|it| self.add(prefix.clone(), it));
            }
            UseTree::Name(it) => prefix.push(it.ident.to_string()),
            UseTree::Rename(it) => prefix.push(it.rename.to_string()),
            UseTree::Glob(_) => {}
        }
        self.found.push((prefix, self.depth));
    }

    fn of(file: &Path, depth: usize) -> Vec<(Vec<String>, usize)> {
        let mut paths = Self {
            depth,
            ..Self::default()
        };
        paths.visit_file(&syn::parse_file(&fs::read_to_string(file).unwrap()).unwrap());
        paths.found
    }
}

impl Visit<'_> for Paths {
    fn visit_item_use(&mut self, item: &ItemUse) {
        self.add(Vec::new(), &item.tree);
    }

    fn visit_path(&mut self, path: &syn::Path) {
        let names = path.segments.iter().map(|it| it.ident.to_string());
        self.found.push((names.collect(), self.depth));
        syn::visit::visit_path(self, path);
    }

    fn visit_item_mod(&mut self, item: &ItemMod) {
        if item.ident != "tests" {
            self.depth += 1;
            syn::visit::visit_item_mod(self, item);
            self.depth -= 1;
        }
    }
}

/// Each with how many modules deep it is.
fn files_in(path: &Path, depth: usize) -> Vec<(PathBuf, usize)> {
    if path.is_dir() {
        let entries = fs::read_dir(path).unwrap();
        return entries
            .flat_map(|it| files_in(&it.unwrap().path(), depth + 1))
            .collect();
    }
    let depth = depth - usize::from(path.ends_with("mod.rs"));
    Vec::from_iter(
        path.extension()
            .is_some_and(|it| it == "rs")
            .then(|| (path.to_owned(), depth)),
    )
}

fn imports_in(source: &Path) -> BTreeMap<String, BTreeSet<String>> {
    let root = ["lib.rs", "main.rs"]
        .map(|it| source.join(it))
        .into_iter()
        .find(|it| it.exists())
        .unwrap();
    // A name that the root takes from a module counts as that module's.
    let mut homes = BTreeMap::new();
    for (mut path, _) in Paths::of(&root, 0) {
        path.retain(|it| it != "self" && it != "crate");
        if let [module, .., name] = &path[..] {
            homes.entry(name.clone()).or_insert(module.clone());
        }
    }
    let mut imports = BTreeMap::<_, BTreeSet<_>>::new();
    for (file, depth) in files_in(source, 0).into_iter().filter(|it| it.0 != root) {
        let top = file.strip_prefix(source).unwrap().iter().next().unwrap();
        let module = top.to_str().unwrap().trim_end_matches(".rs");
        for (path, depth) in Paths::of(&file, depth) {
            let supers = path.iter().take_while(|it| *it == "super").count();
            let name = match path.first().map(String::as_str) {
                Some("crate") => path.get(1),
                _ => path.get(supers).filter(|_| supers == depth),
            };
            let is_module = |name: &&String| {
                source.join(name).exists() || source.join(format!("{name}.rs")).exists()
            };
            let other = name.and_then(|name| Some(name).filter(is_module).or(homes.get(name)));
            imports
                .entry(module.to_owned())
                .or_default()
                .extend(other.filter(|it| *it != module).cloned());
        }
    }
    imports
}

#[test]
fn no_crate_has_an_import_cycle_between_its_top_level_modules() {
    let gateway = Path::new(env!("CARGO_MANIFEST_DIR"));
    let crates = fs::read_dir(gateway)
        .unwrap()
        .map(|it| it.unwrap().path().join("src"));
    let others = [
        gateway.join("src"),
        gateway.join("../gateway-ebpf/src/programs"),
    ];
    let (mut cycles, mut seen) = (Vec::new(), 0);
    for source in crates.filter(|it| it.exists()).chain(others) {
        let mut imports = imports_in(&source);
        seen += imports.values().map(BTreeSet::len).sum::<usize>();
        // What imports nothing that is left, or is imported by nothing, is on no cycle.
        for _ in 0..imports.len() {
            let left = imports.clone();
            imports.retain(|module, _| left.values().any(|others| others.contains(module)));
            imports
                .values_mut()
                .for_each(|others| others.retain(|it| left.contains_key(it)));
            imports.retain(|_, others| !others.is_empty());
        }
        cycles.extend((!imports.is_empty()).then_some((source, imports)));
    }
    assert!(seen > 100, "only {seen} imports were found");
    assert!(cycles.is_empty(), "{cycles:#?}");
}
