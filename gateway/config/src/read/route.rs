//! One item of `routes`.

use super::{
    address, exit,
    fields::Fields,
    port,
    reader::{Reader, flag},
    selector,
};
use crate::{
    Addressing, Destination, Diagnostic, MAX_VIA, Mode, OnFailure, PortRange, Route, Via,
    problem::Place,
    schema::ROUTE,
    source::owner,
    wording::{closest, quote},
    yaml::{Node, Value},
};

#[derive(Clone)]
pub struct RouteEntry {
    /// As much as could be read. Its id and name are empty unless it has a `name`.
    pub route: Route,
    pub is_broken: bool,
    /// Its author wants its traffic left alone, so it must not reject when it is broken.
    pub is_passthrough: bool,
    /// It may be meant for fewer pods or nodes than could be read.
    pub has_unknown_scope: bool,
    pub via_place: Place,
    pub to_place: Place,
    /// Where it says `address: real`, if it does.
    pub real_place: Option<Place>,
}

impl RouteEntry {
    pub fn is_named(&self) -> bool {
        !self.route.name.is_empty()
    }
}

pub fn read(reader: &mut Reader, node: &Node) {
    let errors_before = reader.errors;
    let fields = reader.fields(node, &ROUTE);
    if !matches!(node.value, Value::Map(_)) {
        return;
    }
    let name = reader.or_default(&fields, "name", name);
    let (matches, has_first_match) = matches(reader, node, &fields);
    let is_name_lost = fields.meant("name").is_some_and(|node| !node.is_null());
    if name.is_empty() && (is_name_lost || !has_first_match) {
        reader.mark_incomplete();
    }
    let except = fields.meant("except");
    let except = except.map(|it| destinations(reader, "except", it));
    let ports = fields.meant("ports").map(|it| ports(reader, it));
    let errors_before_scope = reader.errors;
    let from = fields.meant("from").map(|it| selector::from(reader, it));
    let nodes = fields.meant("nodes").map(|it| selector::nodes(reader, it));
    // An unknown field may be a part of `from` that is not indented enough.
    let has_unknown_scope = reader.errors > errors_before_scope || fields.has_unknown;
    let place = reader.place(node);
    let route = Route {
        id: if name.is_empty() {
            String::new()
        } else {
            format!("{}/{name}", owner(&place))
        },
        name,
        place,
        matches,
        except: except.unwrap_or_default(),
        ports: ports.unwrap_or_default(),
        from: from.unwrap_or_default(),
        to: reader.optional(&fields, "to", address::target),
        via: via(reader, node, &fields),
        on_failure: reader.or_default(&fields, "onFailure", on_failure),
        nodes: nodes.unwrap_or_default(),
        mode: reader.or_default(&fields, "mode", mode),
        address: reader.or_default(&fields, "address", addressing),
        door: reader.or_default(&fields, "door", flag),
        ..Route::default()
    };
    if let (Via::Direct, Some(to)) = (&route.via, fields.get("to")) {
        let why = diagnostic!(
            CONFLICTING_FIELDS: "`to` does not go with `via: direct`";
            "remove `to`, or name an exit in `via`"
        );
        reader.error(to, why);
    }
    if let (Addressing::Virtual, Some(address)) = (route.address, fields.get("address")) {
        if route.via == Via::Direct {
            let why = diagnostic!(
                CONFLICTING_FIELDS: "`address: virtual` does not go with `via: direct`";
                "remove it, or name an exit in `via`"
            );
            reader.error(address, why);
        } else if reader.errors == errors_before && !route.matches_names() {
            let why = diagnostic!(
                CONFLICTING_FIELDS: "`address: virtual` gives names virtual IPs, and `match` has \
                 no name";
                "add one, or remove `address`"
            );
            reader.error(address, why);
        }
    }
    let mode = fields.meant("mode").and_then(Node::text);
    let is_real = |node: &&Node| node.text().map(addressing) == Some(Ok(Addressing::Real));
    let real = fields.get("address").filter(is_real);
    let place_of = |field| reader.place(fields.get(field).unwrap_or(node));
    let entry = RouteEntry {
        is_broken: reader.errors > errors_before,
        is_passthrough: route.via == Via::Direct
            || mode.is_some_and(|mode| closest(mode, ["observe"]).is_some()),
        has_unknown_scope,
        via_place: place_of("via"),
        to_place: place_of("to"),
        real_place: real.map(|node| reader.place(node)),
        route,
    };
    reader.written.routes.push(entry);
}

fn name(text: &str) -> Result<String, Diagnostic> {
    if text.len() > 253 || text.contains(['\n', '\t']) {
        return Err(invalid!("too long"; "use one line of at most 253 bytes"));
    }
    Ok(text.to_owned())
}

/// Also tells whether the first match, which an unnamed route is known by, could be read.
fn matches(reader: &mut Reader, route: &Node, fields: &Fields) -> (Vec<Destination>, bool) {
    let node = fields.get("match");
    let Some((node, first)) = node.zip(node.and_then(|node| node.items().next())) else {
        let fix = "list a name, an address or a CIDR, as in `match: git.example.com`";
        match fields.meant("match") {
            _ if fields.is_misspelt("match") => {}
            Some(empty) => {
                reader.error(empty, diagnostic!(EMPTY_FIELD: "`match` is empty"; "{fix}"))
            }
            None => reader.error(
                route,
                diagnostic!(MISSING_FIELD: "this route has no `match`"; "{fix}"),
            ),
        }
        return (Vec::new(), false);
    };
    let errors_before = reader.errors;
    let matches = destinations(reader, "match", node);
    let is_valid = |text: &str| address::destination(text.trim_ascii()).is_ok();
    let has_first = reader.errors == errors_before || first.text().is_some_and(is_valid);
    (matches, has_first)
}

fn destinations(reader: &mut Reader, field: &str, node: &Node) -> Vec<Destination> {
    let is_teams = reader.team.is_some();
    reader.list(field, node, |text| {
        if is_teams && text.starts_with(['*', '.']) {
            return Err(diagnostic!(
                ADMINISTRATOR_ONLY: "a team's route cannot have a wildcard";
                "list each name in full"
            ));
        }
        address::destination(text)
    })
}

fn ports(reader: &mut Reader, node: &Node) -> Vec<PortRange> {
    if node.is_null() {
        let why = diagnostic!(
            EMPTY_FIELD: "`ports` has no value, so the route takes every port";
            "list some, or remove it"
        );
        reader.warning(node, why);
    } else if !node.has_items() {
        let why = diagnostic!(
            EMPTY_FIELD: "`ports` is an empty list, which could mean none or all";
            "list some, or remove it for all"
        );
        reader.error(node, why);
    }
    if let Some(item) = node.items().find(|it| matches!(it.value, Value::Map(_))) {
        let why = diagnostic!(WRONG_TYPE: "a port is not a mapping"; "write `ports: [22, 443/tcp, 8000-8100/udp]`");
        reader.error(item, why);
        reader.skip(node);
        return Vec::new();
    }
    reader.list("ports", node, port::range)
}

fn mode(text: &str) -> Result<Mode, Diagnostic> {
    match text.to_ascii_lowercase().as_str() {
        "enforce" => Ok(Mode::Enforce),
        "observe" => Ok(Mode::Observe),
        _ => Err(invalid!("unknown value {}", quote(text); "use `enforce` or `observe`")),
    }
}

fn addressing(text: &str) -> Result<Addressing, Diagnostic> {
    match text.to_ascii_lowercase().as_str() {
        "real" => Ok(Addressing::Real),
        "virtual" => Ok(Addressing::Virtual),
        _ => Err(invalid!(
            "unknown value {}", quote(text);
            "use `real` or `virtual`, and put a server's address in `to`"
        )),
    }
}

fn via(reader: &mut Reader, route: &Node, fields: &Fields) -> Via {
    let node = fields.meant("via");
    let Some(node) = node.filter(|node| node.has_items()) else {
        let why = diagnostic!(
            MISSING_FIELD: "this route has no exit"; "name one in `via`, or write `via: direct`"
        );
        reader.error(node.unwrap_or(route), why);
        return Via::Exits(Vec::new());
    };
    let names = reader.list("via", node, |text| {
        if text.eq_ignore_ascii_case("direct") {
            return Ok("direct".to_owned());
        }
        exit::check_name(text).map(|()| text.to_owned())
    });
    if names == ["direct"] && node.items().count() == 1 {
        return Via::Direct;
    }
    if names.iter().any(|name| name == "direct") {
        let why = diagnostic!(
            CONFLICTING_FIELDS: "`direct` cannot be listed beside exits";
            "to fall back to it, write `onFailure: direct`"
        );
        reader.error(node, why);
    } else if let Err(why) = check_exit_count(&names) {
        reader.error(node, why);
    } else {
        return Via::Exits(names);
    }
    Via::Exits(Vec::new())
}

pub fn check_exit_count(names: &[String]) -> Result<(), Diagnostic> {
    match names.len() {
        0..=MAX_VIA => Ok(()),
        count => Err(diagnostic!(
            OVER_LIMIT: "`via` lists {count} exits"; "keep at most {MAX_VIA}"
        )),
    }
}

fn on_failure(text: &str) -> Result<OnFailure, Diagnostic> {
    match text.to_ascii_lowercase().as_str() {
        "reject" => Ok(OnFailure::Reject),
        "direct" => Ok(OnFailure::Direct),
        _ => Err(invalid!("unknown value {}", quote(text); "use `reject` or `direct`")),
    }
}
