//! The `exits` section.

use ipnet::IpNet;

use super::{
    address,
    fields::{Fields, Pair, Schema, Unsupported},
    reader::Reader,
    selector,
};
use crate::{
    config::{
        Exit,
        wording::{lookalike, quote},
        yaml::{Node, Value},
    },
    problem::Place,
};

pub struct ExitEntry {
    pub name: String,
    pub place: Place,
    /// `None` if it is broken.
    pub exit: Option<Exit>,
}

const EXIT: Schema = Schema {
    what: "an exit, such as `{interface: tailscale0}`",
    fields: &["interface", "resolver", "delegateTo", "allow"],
    unsupported: &[
        Unsupported::field("probe"),
        Unsupported::unless("exclusive", "false"),
        Unsupported::field("wireguard"),
        Unsupported::field("proxy"),
        Unsupported::field("credentials"),
        Unsupported::field("tls"),
    ],
};

pub fn read_all(reader: &mut Reader, node: &Node) {
    if matches!(&node.value, Value::List(items) if items.is_empty()) {
        return;
    }
    let expected = "exits by name, such as `tailnet: {interface: tailscale0}`";
    // A repeated name is for the merge to judge, like one in another file.
    for Pair { name, key, value } in reader.pairs(node, expected) {
        if let Err(why) = check_name(name) {
            reader.error(key, why);
            reader.doubt();
            continue;
        }
        let exit = read(reader, key, value);
        reader.written.exits.push(ExitEntry {
            name: name.to_owned(),
            place: reader.place(key),
            exit,
        });
    }
}

fn read(reader: &mut Reader, key: &Node, node: &Node) -> Option<Exit> {
    let errors_before = reader.errors;
    let fields = (!node.is_null()).then(|| reader.fields(node, &EXIT));
    let interface = fields.as_ref().and_then(|fields| fields.get("interface"));
    if interface.is_none() && reader.errors == errors_before {
        reader.error(
            key,
            "this exit has no `interface`; name its device, as in `interface: tailscale0`",
        );
    }
    let fields = fields?;
    let (delegate_to, allow) = delegation(reader, &fields);
    let resolver = fields
        .get("resolver")
        .and_then(|node| reader.value("resolver", node, address::resolver));
    let exit = Exit {
        interface: reader.value("interface", interface?, device)?,
        place: reader.place(key),
        delegate_to,
        allow,
        resolver,
    };
    (reader.errors == errors_before).then_some(exit)
}

fn delegation(reader: &mut Reader, fields: &Fields) -> (Vec<String>, Vec<IpNet>) {
    let filled = |field| {
        fields
            .meant(field)
            .filter(|node| node.items().next().is_some())
    };
    let (mut namespaces, mut allow) = (Vec::new(), Vec::new());
    if let Some(node) = filled("allow") {
        allow = reader.list("allow", node, address::cidr);
    }
    if let Some(node) = filled("delegateTo") {
        namespaces = reader.list("delegateTo", node, selector::namespace);
        if filled("allow").is_none() {
            reader.error(node, "`delegateTo` needs `allow`; list what the teams may reach, as in `allow: [100.64.0.0/24]`");
        }
    } else if let Some(node) = filled("allow") {
        reader.warning(node, "`allow` limits only teams' routes, and this exit has no `delegateTo`; add that, or remove `allow`");
    }
    namespaces.sort();
    allow.sort();
    (namespaces, allow)
}

pub fn check_name(name: &str) -> Result<(), String> {
    let is_allowed = |c: char| c.is_alphanumeric() || "-_.".contains(c);
    if let Some(cause) = lookalike(name) {
        Err(cause)
    } else if name.eq_ignore_ascii_case("direct") {
        Err("`direct` is reserved for `via: direct`; give the exit another name".to_owned())
    } else if name.is_empty() || name.len() > 63 || !name.chars().all(is_allowed) {
        Err(format!(
            "{} cannot name an exit; use up to 63 letters, digits, `-`, `_` and dots",
            quote(name)
        ))
    } else {
        Ok(())
    }
}

/// The kernel's rule for device names.
fn device(text: &str) -> Result<String, String> {
    let is_forbidden = |c: char| c.is_whitespace() || "/:".contains(c);
    if text.len() > 15 || text.contains(is_forbidden) || text == "." || text == ".." {
        return Err(format!(
            "{} cannot name a device (at most 15 bytes, with no space, `/` or `:`); \
             use the name that `ip link` shows",
            quote(text)
        ));
    }
    if text.contains(['*', ',']) {
        return Err(format!(
            "{} is not one device; use the exact name that `ip link` shows",
            quote(text)
        ));
    }
    Ok(text.to_owned())
}
