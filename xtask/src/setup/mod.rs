//! What each task needs on the machine.

mod apt;
mod conda;
mod go;
mod kernels;
mod kube_router;
mod monitoring;
mod oldest_kubernetes;
mod resolvers;
mod sshd;
mod tailscale;
mod toolchain;

use anyhow::Result;

use crate::tools::Tools;
pub use toolchain::{aim_at, use_pinned_rust};

const COREDNS: &str = "coredns=1.8.4";

const LAB_CLIENTS: [&str; 14] = [
    "conntrack",
    "curl",
    "ethtool",
    "git",
    "iproute2",
    "iptables",
    "iputils-ping",
    "netcat-openbsd",
    "nftables",
    "openssh-client",
    "openssl",
    "procps",
    "wireguard-go",
    "wireguard-tools",
];

const PROXIES: [&str; 4] = [
    "dante-server",
    "redsocks",
    "squid-langpack",
    "squid-openssl",
];

const KUBERNETES: [&str; 2] = ["kubernetes-server=1.34.3", "kubernetes-client=1.34.3"];

const HELM: [&str; 1] = ["kubernetes-helm=4.2.0"];
const NODE: [&str; 1] = ["kubernetes-node=1.34.3"];
const CONTAINERS: [&str; 6] = [
    "docker-registry",
    "busybox-static",
    "containerd",
    "containernetworking-plugins",
    "runc",
    "skopeo",
];

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Need {
    Build,
    Lint,
    Lab,
    CoreDns,
    Resolvers,
    Microsocks,
    Kube,
    OldestKube,
    Helm,
    Node,
    Proxies,
    Vm,
    OldKernel,
    Arm64,
    Tailscale,
    Policy,
    Monitoring,
}

impl Need {
    pub fn named(names: &[&str]) -> Option<Vec<Self>> {
        use Need::*;
        let mut needs = Vec::new();
        for name in names {
            needs.extend_from_slice(match *name {
                "build" => &[Build],
                "lint" => &[Lint],
                "lab" => &[Lab],
                "coredns" => &[CoreDns],
                "dns" => &[CoreDns, Resolvers],
                "microsocks" => &[Microsocks],
                "kube" => &[Kube],
                "oldest-kube" => &[OldestKube],
                "helm" => &[Helm],
                "node" => &[Node],
                "proxies" => &[Microsocks, Proxies],
                "vm" => &[Vm],
                "old-kernel" => &[OldKernel],
                "arm64" => &[Arm64],
                "tailscale" => &[Tailscale],
                "policy" => &[Policy],
                "monitoring" => &[Monitoring],
                "all" => &[
                    Build, Lint, Lab, CoreDns, Resolvers, Microsocks, Kube, OldestKube, Helm, Node,
                    Proxies, Vm, OldKernel, Arm64, Tailscale, Policy, Monitoring,
                ],
                _ => return None,
            });
        }
        Some(needs)
    }
}

/// Installs what is missing, and says nothing about what is there.
pub fn provide(tools: &Tools, needs: &[Need]) -> Result<()> {
    let _lock = tools.lock()?;
    for need in needs {
        match need {
            Need::Build => {
                toolchain::provide_rust_source(tools)?;
                toolchain::provide_linker(tools)?;
            }
            Need::Lint => {
                toolchain::provide_linters()?;
                apt::install(&["git", "shellcheck"])?;
            }
            Need::Lab => {
                apt::install(&LAB_CLIENTS)?;
                sshd::provide(tools)?;
            }
            Need::CoreDns => provide_coredns(tools)?,
            Need::Resolvers => resolvers::provide(tools)?,
            Need::Microsocks => apt::unpack(tools, &["microsocks"])?,
            Need::Kube => {
                apt::unpack(tools, &["etcd-server"])?;
                apt::unpack(tools, &["tinyproxy-bin"])?;
                conda::provide(tools, "kubernetes", &KUBERNETES, conda::Dependencies::Skip)?;
            }
            Need::OldestKube => oldest_kubernetes::provide(tools)?,
            Need::Helm => {
                conda::provide(tools, "helm", &HELM, conda::Dependencies::Skip)?;
            }
            Need::Node => {
                apt::unpack(tools, &CONTAINERS)?;
                // Debian 12's has no NRI.
                tools.install_once("containerd-1.7", "trixie", |folder| {
                    apt::extract("trixie", "containerd", folder)
                })?;
                conda::provide(tools, "node", &NODE, conda::Dependencies::Skip)?;
                provide_coredns(tools)?;
            }
            Need::Proxies => apt::unpack(tools, &PROXIES)?,
            Need::Monitoring => monitoring::provide(tools)?,
            Need::Vm => kernels::provide(tools)?,
            Need::OldKernel => kernels::provide_old(tools)?,
            Need::Arm64 => kernels::provide_arm64(tools)?,
            Need::Tailscale => tailscale::provide(tools)?,
            Need::Policy => kube_router::provide(tools)?,
        }
    }
    go::remove_fetched(tools)
}

fn provide_coredns(tools: &Tools) -> Result<()> {
    conda::provide(tools, "coredns", &[COREDNS], conda::Dependencies::Skip)?;
    Ok(())
}
