//! The fields that users write. The reader takes no others, and the JSON Schema is made from these.

pub struct Mapping {
    /// Completes "expected ...".
    pub what: &'static str,
    pub fields: &'static [Field],
}

pub struct Field {
    pub name: &'static str,
    pub form: Form,
    /// What an editor shows.
    pub description: &'static str,
}

/// What a field holds.
pub enum Form {
    /// One value, or a list of any length.
    Any(&'static Form),
    /// One value, or a list that is not empty.
    Many(&'static Form),
    /// By its name in the JSON Schema's `definitions`.
    Is(&'static str),
}

impl Mapping {
    pub fn names(&self) -> impl Iterator<Item = &'static str> {
        self.fields.iter().map(|field| field.name)
    }
}

macro_rules! mapping {
    ($what:literal: $($(#[doc = $line:literal])+ $name:ident: $form:expr,)+) => {{
        use Form::*;
        Mapping { what: $what, fields: &[$(Field {
            name: stringify!($name),
            form: $form,
            description: concat!($($line),+),
        }),+] }
    }};
}

pub const DOCUMENT: Mapping = mapping! { "a mapping with `routes`, `exits` or `cluster`":
    /// What goes through which exit. Their order does not matter.
    routes: Any(&Is("route")),
    /// The ways out, by name. Not in a team's ConfigMap.
    exits: Is("exits"),
    /// Pod, Service and node ranges, which are never captured. All sources add to it. Not in a
    /// team's ConfigMap.
    cluster: Any(&Is("cidr")),
};

/// An exit has exactly one of these fields, or with `gateway` at most one.
pub const EXIT_KINDS: [&str; 3] = ["interface", "wireguard", "proxy"];

pub const EXIT: Mapping = mapping! { "an exit, such as `{interface: tailscale0}`":
    /// An existing device, as `ip link` names it: tun, WireGuard or Ethernet-like.
    interface: Is("device"),
    /// wg-quick files, from which byway makes the device.
    wireguard: Is("secretSource"),
    /// An HTTP, HTTPS or SOCKS5 proxy's URL, with no password in it. Default ports: 80, 443 and 1080.
    proxy: Is("proxyUrl"),
    /// The nodes from which the traffic leaves, by label. An `interface` or `wireguard` is then on those nodes
    /// alone. Needs `--kube`.
    gateway: Is("labelSelector"),
    /// The addresses that servers see. On gateways, one that no node holds moves between them. Default: the
    /// device's own.
    source: Many(&Is("address")),
    /// For the proxy: a Secret with the keys username and password, or a file with user:password.
    credentials: Is("secretSource"),
    /// For an https proxy: ca.crt, and tls.crt with tls.key for a client certificate.
    tls: Is("secretSource"),
    /// A DNS server's address, with an optional :port. The names of this exit's routes are resolved
    /// there, through the exit.
    resolver: Is("resolver"),
    /// What shows that the exit works: an address and port to connect to, or a bare address to ping.
    /// For a proxy, a name or an address, with a port.
    probe: Is("server"),
    /// Pods get into the device only by a route. Default: true with `wireguard`, else false.
    exclusive: Is("boolean"),
    /// The namespaces that may write their own routes through this exit. Needs `allow`.
    delegateTo: Any(&Is("namespace")),
    /// What those namespaces' routes may reach. It does not limit the administrator's routes.
    allow: Any(&Is("cidr")),
    /// Whether those namespaces' routes may say `door: true`, which goes round NetworkPolicy.
    delegateDoor: Is("flag"),
};

pub const ROUTE: Mapping = mapping! { "a route, with `match` and `via`":
    /// Unique within its file or ConfigMap. Default: the first match.
    name: Is("routeName"),
    /// Names, wildcards, addresses and CIDRs.
    match: Many(&Is("destination")),
    /// What to take out of `match`. It falls to the next route.
    except: Any(&Is("destination")),
    /// Such as 22, 443/tcp or 8000-8100/udp. Default: all TCP and UDP, and ping.
    ports: Many(&Is("port")),
    /// Whose connections the route takes. All its parts must hold, and `host` adds to them.
    /// Default: every pod.
    from: Is("from"),
    /// An address or name to connect to instead, with an optional :port. Not with `via: direct`.
    to: Is("server"),
    /// What pods are told for the route's names: their true addresses, or virtual IPs. `virtual`
    /// needs a name in `match`, and an exit in `via`. Always `virtual` with a proxy in `via`.
    address: Is("addressing"),
    /// Up to four exits, of which the first healthy one is used; or `direct`, to carve a hole in a
    /// wider route.
    via: Many(&Is("exitName")),
    /// What happens with no healthy exit.
    onFailure: Is("onFailure"),
    /// The nodes on which the route applies, by label. Needs `--kube`. Default: every node.
    nodes: Is("labelSelector"),
    /// `observe` counts the new connections that the route would have won, and changes nothing.
    mode: Is("mode"),
    /// Whether the explicit proxy of `--proxy-listen` serves the route too.
    door: Is("flag"),
};

pub const FROM: Mapping = mapping! { "`namespaces`, `labels`, `cidrs` or `host` under `from`":
    /// The pods' namespaces. Needs `--kube`. A team's route always has its own.
    namespaces: Many(&Is("namespace")),
    /// The pods' namespaces, by label. Needs `--kube`. Not in a team's route.
    namespaceSelector: Is("labelSelector"),
    /// The pods' service accounts, as NAMESPACE/NAME, or in a team's route as NAME. Needs `--kube`.
    serviceAccounts: Many(&Is("serviceAccount")),
    /// The pods, by label. Needs `--kube`.
    labels: Is("labelSelector"),
    /// The pods, by source address.
    cidrs: Many(&Is("cidr")),
    /// `true` adds the node's own processes and hostNetwork pods; `only` takes them alone. Not in a
    /// team's route.
    host: Is("host"),
};

pub const LABEL_SELECTOR: Mapping = mapping! { "`matchLabels` or `matchExpressions`":
    /// Labels that must all have these values.
    matchLabels: Is("labelMap"),
    /// Requirements that must all hold.
    matchExpressions: Any(&Is("expression")),
};

pub const EXPRESSION: Mapping = mapping! { "an expression, such as `{key: tier, operator: Exists}`":
    /// The label's key.
    key: Is("labelKey"),
    /// How the label must relate to `values`.
    operator: Is("operator"),
    /// Only with `In` and `NotIn`.
    values: Any(&Is("labelValue")),
};
