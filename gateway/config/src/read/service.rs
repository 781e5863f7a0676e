//! The route that a Service's annotations ask for. Their values are never parsed as YAML.

use std::{collections::HashSet, hash::Hash};

use super::{RouteEntry, address, exit, port, route};
use crate::{
    Destination, Diagnostic, Route, Server, Service, ServiceSettings, Target, Via,
    problem::Place,
    report::Report,
    services::{OWNER, PORTS, PREFIX, TAILNET_FQDN, TO, VIA},
    wording::{closest, filled, one_of, quote},
};

struct Annotations<'a> {
    service: &'a Service,
    report: &'a mut Report,
    is_broken: bool,
}

pub fn read(service: &Service, settings: &ServiceSettings, report: &mut Report) -> RouteEntry {
    let mut annotations = Annotations {
        service,
        report,
        is_broken: false,
    };
    annotations.refuse_unknown();
    let (to_key, to) = annotations.target();
    let (via_key, via) = annotations.via(to_key, settings);
    let route = Route {
        id: format!("{OWNER}/{}", service.name),
        name: service.name.clone(),
        place: service.place(),
        matches: annotations.cluster_name(settings).into_iter().collect(),
        ports: annotations.list(PORTS, port::range),
        to,
        via: Via::Exits(via),
        is_shared: service.tailnet_targets().next().is_some(),
        ..Route::default()
    };
    RouteEntry {
        route,
        is_broken: annotations.is_broken,
        is_passthrough: false,
        has_unknown_scope: false,
        via_place: annotations.place(via_key),
        real_place: None,
        to_place: annotations.place(to_key),
    }
}

impl Annotations<'_> {
    fn place(&self, key: &str) -> Place {
        Place {
            key: Some(key.to_owned()),
            ..self.service.place()
        }
    }

    fn error(&mut self, key: &str, why: Diagnostic) {
        self.is_broken = true;
        self.report.error(self.place(key), why);
    }

    fn has(&self, key: &str) -> bool {
        self.service.annotations.contains_key(key)
    }

    fn value<T>(
        &mut self,
        key: &str,
        parse: impl FnOnce(&str) -> Result<T, Diagnostic>,
    ) -> Option<T> {
        let text = self.service.annotations.get(key)?.trim_ascii();
        let parsed = filled(text).and_then(parse);
        parsed.map_err(|why| self.error(key, why)).ok()
    }

    /// Values between commas, in order and without repeats.
    fn list<T: Clone + Eq + Hash>(
        &mut self,
        key: &str,
        parse: impl Fn(&str) -> Result<T, Diagnostic>,
    ) -> Vec<T> {
        let parse_all = |text: &str| {
            if text.contains(['[', ']']) {
                return Err(
                    invalid!("found brackets"; "write the values with only commas between"),
                );
            }
            text.split(',').map(str::trim_ascii).map(parse).collect()
        };
        let mut values: Vec<T> = self.value(key, parse_all).unwrap_or_default();
        let mut seen = HashSet::new();
        values.retain(|value| seen.insert(value.clone()));
        values
    }

    fn refuse_unknown(&mut self) {
        let known = [TO, VIA, PORTS];
        for key in self.service.annotations.keys() {
            if key.starts_with(PREFIX) && !known.contains(&key.as_str()) {
                let why = diagnostic!(
                    UNKNOWN_FIELD: "unknown annotation"; "use {}", one_of(&known)
                );
                self.error(key, why.or_guess(closest(key, known)));
            }
        }
    }

    /// With the annotation that gives it.
    fn target(&mut self) -> (&'static str, Option<Target>) {
        let tailnet: Vec<_> = self.service.tailnet_targets().collect();
        match tailnet[..] {
            _ if self.has(TO) => (TO, self.value(TO, address::target)),
            [] => {
                let why = diagnostic!(
                    MISSING_FIELD: "is missing"; "name the server, as in `byway/to: 100.64.0.9`"
                );
                self.error(TO, why);
                (TO, None)
            }
            [key] => {
                let target = self.value(key, |text| tailnet_target(key, text));
                (key, target)
            }
            [key, other, ..] => {
                let why = diagnostic!(CONFLICTING_FIELDS: "does not go with `{other}`"; "keep one");
                self.error(key, why);
                (key, None)
            }
        }
    }

    /// With the annotation that asks for those exits.
    fn via(
        &mut self,
        to_key: &'static str,
        settings: &ServiceSettings,
    ) -> (&'static str, Vec<String>) {
        if !self.has(VIA) {
            if let Some(exit) = settings.tailnet_exit.as_ref().filter(|_| to_key != TO) {
                return (to_key, vec![exit.clone()]);
            }
            let why = diagnostic!(
                MISSING_FIELD: "is missing"; "name an exit, as in `byway/via: tailnet`"
            );
            self.error(VIA, why);
        }
        let names = self.list(VIA, |text| {
            if text.eq_ignore_ascii_case("direct") {
                return Err(invalid!("a Service's route cannot go `direct`"; "name an exit"));
            }
            exit::check_name(text).map(|()| text.to_owned())
        });
        if let Err(why) = route::check_exit_count(&names) {
            self.error(VIA, why);
            return (VIA, Vec::new());
        }
        (VIA, names)
    }

    fn cluster_name(&mut self, settings: &ServiceSettings) -> Option<Destination> {
        let (service, domain) = (self.service, &settings.cluster_domain);
        let name = format!("{}.{}.svc.{domain}", service.name, service.namespace);
        let name = address::name(&name);
        if let Err(why) = &name {
            self.is_broken = true;
            let why = why.clone().about("its name in the cluster");
            self.report.error(service.place(), why);
        }
        name.ok().map(Destination::Name)
    }
}

fn tailnet_target(key: &str, text: &str) -> Result<Target, Diagnostic> {
    let target = address::target(text)?;
    let is_name = matches!(target.server, Server::Name(_));
    if target.port.is_none() && is_name == (key == TAILNET_FQDN) {
        return Ok(target);
    }
    let wanted = if key == TAILNET_FQDN {
        "a name alone, such as `db.tail1234.ts.net`"
    } else {
        "an address alone, such as `100.64.0.9`"
    };
    Err(invalid!("found {}", quote(text); "write {wanted}"))
}
