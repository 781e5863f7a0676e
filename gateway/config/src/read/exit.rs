//! The `exits` section.

use std::net::IpAddr;

use byway_ebpf::gateway::{self, MAX_ADDRESSES};
use ipnet::IpNet;

use super::{
    address,
    fields::{Fields, Pair},
    proxy,
    reader::{Reader, flag},
    secret, selector,
};
use crate::{
    Diagnostic, Exit, ExitKind, Gateway, Proxy, Scheme, Server, Target,
    ids::id_of,
    problem::Place,
    schema::{EXIT, EXIT_KINDS},
    wording::{lookalike, one_of, quote},
    yaml::{Node, Value},
};

#[derive(Clone)]
pub struct ExitEntry {
    pub name: String,
    pub place: Place,
    /// `None` if it is broken.
    pub exit: Option<Exit>,
}

pub fn read_all(reader: &mut Reader, node: &Node) {
    if matches!(&node.value, Value::List(items) if items.is_empty()) {
        return;
    }
    let expected = "exits by name, such as `tailnet: {interface: tailscale0}`";
    // A repeated name is for the merge to judge, like one in another file.
    for Pair { name, key, value } in reader.pairs(node, expected) {
        if let Err(why) = check_name(name) {
            reader.error(key, why);
            reader.mark_incomplete();
            continue;
        }
        let exit = read(reader, name, key, value);
        reader.written.exits.push(ExitEntry {
            name: name.to_owned(),
            place: reader.place(key),
            exit,
        });
    }
}

fn read(reader: &mut Reader, name: &str, key: &Node, node: &Node) -> Option<Exit> {
    let errors_before = reader.errors;
    let fields = if node.is_null() {
        Fields::default()
    } else {
        reader.fields(node, &EXIT)
    };
    let gateway = fields.meant("gateway");
    let mut kinds = EXIT_KINDS.to_vec();
    kinds.retain(|kind| fields.get(kind).is_some());
    if let [first, second, ..] = kinds[..] {
        let why = diagnostic!(
            CONFLICTING_FIELDS: "this exit has both `{first}` and `{second}`";
            "keep one, or make two exits and list both in `via`"
        );
        reader.error(key, why);
    } else if kinds.is_empty() && gateway.is_none() && reader.errors == errors_before {
        let why = diagnostic!(
            MISSING_FIELD: "this exit has no {}", one_of(&[&EXIT_KINDS[..], &["gateway"]].concat());
            "give it one, as in `interface: tailscale0`"
        );
        reader.error(key, why);
    }
    // The exit would seem to work without them.
    for field in ["credentials", "tls", "probe", "exclusive"] {
        if let Some(node) = fields.meant(field).filter(|node| node.is_null()) {
            let why = diagnostic!(
                EMPTY_FIELD: "`{field}` has no value, so it is ignored"; "fill it in, or remove it"
            );
            reader.warning(node, why);
        }
    }
    let (delegate_to, allow) = delegation(reader, &fields);
    let mut exit = Exit {
        place: reader.place(key),
        delegate_to,
        allow,
        delegate_door: reader.or_default(&fields, "delegateDoor", flag),
        ..Exit::default()
    };
    if let Some(node) = fields.get("delegateDoor")
        && exit.delegate_door
        && exit.delegate_to.is_empty()
    {
        let why = diagnostic!(
            IGNORED_FIELD: "`delegateDoor` is for teams' routes, and this exit has no `delegateTo`";
            "add that, or remove `delegateDoor`"
        );
        reader.warning(node, why);
    }
    if kinds.contains(&"proxy") {
        read_proxy(reader, &fields, &mut exit);
    } else if !kinds.is_empty() || gateway.is_some() {
        read_device(reader, name, &fields, &mut exit);
        exit.source = read_source(reader, &fields);
        if let Some(node) = gateway {
            exit.kind = ExitKind::Gateway(Gateway {
                nodes: selector::gateways(reader, node),
                device: format!("bygw{:08x}", short_id(name)),
                tunnel: (!kinds.is_empty()).then(|| Box::new(exit.kind.clone())),
            });
        }
    }
    (reader.errors == errors_before).then_some(exit)
}

fn read_device(reader: &mut Reader, name: &str, fields: &Fields, exit: &mut Exit) {
    for field in ["credentials", "tls"] {
        if let Some(node) = fields.get(field) {
            let why = diagnostic!(
                CONFLICTING_FIELDS: "`{field}` goes only with `proxy`"; "remove it"
            );
            reader.error(node, why);
        }
    }
    let source = fields
        .get("wireguard")
        .and_then(|node| secret::source(reader, "wireguard", "wg-quick files", node));
    let is_own = source.is_some();
    let named = reader.optional(fields, "interface", device);
    exit.kind = match source {
        Some(source) => ExitKind::WireGuard {
            device: wireguard_device(name),
            source,
        },
        None => ExitKind::Interface(named.unwrap_or_default()),
    };
    exit.resolver = reader.optional(fields, "resolver", address::resolver);
    exit.probe = reader.optional(fields, "probe", probe_by_device);
    exit.exclusive = reader.optional(fields, "exclusive", flag).unwrap_or(is_own);
}

fn read_source(reader: &mut Reader, fields: &Fields) -> Vec<IpAddr> {
    let Some(node) = fields.meant("source") else {
        return Vec::new();
    };
    if !node.has_items() {
        let why = diagnostic!(EMPTY_FIELD: "`source` is empty"; "fill it in, or remove it for the device's own address");
        reader.error(node, why);
    }
    let addresses = reader.list("source", node, source_address);
    if addresses.len() > MAX_ADDRESSES {
        let why = invalid!("`source` has more than {MAX_ADDRESSES} addresses"; "share them out among several exits");
        reader.error(node, why);
    }
    addresses
}

fn source_address(text: &str) -> Result<IpAddr, Diagnostic> {
    let range = address::cidr(text)?;
    let address = range.addr();
    if range != address.into()
        || address.is_loopback()
        || address.is_unspecified()
        || address.is_multicast()
    {
        return Err(
            invalid!("{} is not an address to send from", quote(text); "write one address with no length, such as 203.0.113.10"),
        );
    }
    Ok(address)
}

fn read_proxy(reader: &mut Reader, fields: &Fields, exit: &mut Exit) {
    for field in ["gateway", "source"] {
        if let Some(node) = fields.get(field) {
            let why = diagnostic!(CONFLICTING_FIELDS: "`{field}` does not go with `proxy`, whose own address servers see"; "remove it");
            reader.error(node, why);
        }
    }
    let url = reader.optional(fields, "proxy", proxy::url);
    let [credentials, tls] = [
        ("credentials", "`username` and `password`"),
        ("tls", "`ca.crt`, or `tls.crt` and `tls.key`, or all three"),
    ]
    .map(|(field, holds)| secret::source(reader, field, holds, fields.get(field)?));
    if let Some(node) = fields.get("tls")
        && url.as_ref().is_some_and(|url| url.scheme != Scheme::Https)
    {
        let why = diagnostic!(
            CONFLICTING_FIELDS: "`tls` goes only with an `https://` proxy";
            "change the URL, or remove `tls`"
        );
        reader.error(node, why);
    }
    if let Some(node) = fields.get("resolver") {
        let why = diagnostic!(
            CONFLICTING_FIELDS: "`resolver` does not go with `proxy`, which is given names and \
             resolves them itself";
            "remove it"
        );
        reader.error(node, why);
    }
    if let Some(node) = fields.get("exclusive")
        && reader.value("exclusive", node, flag) == Some(true)
    {
        let why = diagnostic!(
            IGNORED_FIELD: "`exclusive` guards a device, and a proxy has none"; "remove it"
        );
        reader.warning(node, why);
    }
    exit.probe = reader.optional(fields, "probe", probe_by_proxy);
    if let Some(url) = url {
        exit.kind = ExitKind::Proxy(Proxy {
            credentials,
            tls,
            ..url
        });
    }
}

/// The device that byway makes for the `wireguard` exit `name`.
fn wireguard_device(name: &str) -> String {
    format!("bywg{:08x}", short_id(name))
}

fn short_id(name: &str) -> u32 {
    gateway::short_id(id_of(name))
}

fn probe_by_device(text: &str) -> Result<Target, Diagnostic> {
    let target = address::target(text)?;
    let Server::Address(address) = target.server else {
        return Err(invalid!(
            "{} is a name, and a DNS failure would pass for the exit's", quote(text);
            "write an address, as in `probe: 100.64.0.7:22`"
        ));
    };
    address::refuse_local(address, "host")?;
    Ok(target)
}

fn probe_by_proxy(text: &str) -> Result<Target, Diagnostic> {
    let target = address::target(text)?;
    if target.port.is_none() {
        return Err(
            invalid!("a proxy carries no ping"; "add a port, as in `probe: api.example.net:443`"),
        );
    }
    Ok(target)
}

fn delegation(reader: &mut Reader, fields: &Fields) -> (Vec<String>, Vec<IpNet>) {
    let filled = |field| fields.meant(field).filter(|node| node.has_items());
    let (mut namespaces, mut allow) = (Vec::new(), Vec::new());
    if let Some(node) = filled("allow") {
        allow = reader.list("allow", node, address::cidr);
    }
    if let Some(node) = filled("delegateTo") {
        namespaces = reader.list("delegateTo", node, selector::namespace);
        if filled("allow").is_none() {
            let why = diagnostic!(
                MISSING_FIELD: "`delegateTo` needs `allow`";
                "list what the teams may reach, as in `allow: [100.64.0.0/24]`"
            );
            reader.error(node, why);
        }
    } else if let Some(node) = filled("allow") {
        let why = diagnostic!(
            IGNORED_FIELD: "`allow` limits only teams' routes, and this exit has no `delegateTo`";
            "add that, or remove `allow`"
        );
        reader.warning(node, why);
    }
    namespaces.sort();
    allow.sort();
    (namespaces, allow)
}

pub fn check_name(name: &str) -> Result<(), Diagnostic> {
    let is_allowed = |c: char| c.is_alphanumeric() || "-_.".contains(c);
    if let Some(cause) = lookalike(name) {
        Err(cause)
    } else if name.eq_ignore_ascii_case("direct") {
        Err(invalid!("`direct` is reserved for `via: direct`"; "give the exit another name"))
    } else if name.is_empty() || name.len() > 63 || !name.chars().all(is_allowed) {
        Err(invalid!(
            "{} cannot name an exit", quote(name); "use up to 63 letters, digits, `-`, `_` and dots"
        ))
    } else {
        Ok(())
    }
}

/// The kernel's rule for device names.
fn device(text: &str) -> Result<String, Diagnostic> {
    let is_forbidden = |c: char| c.is_whitespace() || "/:".contains(c);
    if text.len() > 15 || text.contains(is_forbidden) || text == "." || text == ".." {
        return Err(invalid!(
            "{} cannot name a device (at most 15 bytes, with no space, `/` or `:`)", quote(text);
            "use the name that `ip link` shows"
        ));
    }
    if text.contains(['*', ',']) {
        return Err(invalid!(
            "{} is not one device", quote(text); "use the exact name that `ip link` shows"
        ));
    }
    Ok(text.to_owned())
}
