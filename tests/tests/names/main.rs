//! Routes by name, seen from pods that use real CoreDNS and real resolvers.

mod neighbours;
mod scene;

mod agent_down;
mod aliases;
mod answers;
mod direct;
mod edns;
mod exits;
mod fixtures;
mod freshness;
mod host;
mod load;
mod over_tcp;
mod parser;
mod policies;
mod retention;
mod selection;
mod slow_resolvers;
mod targets;
mod unhooked;
mod virtual_ips;
mod vpn;
mod wildcards;
