//! Naming what an old kernel lacks, where the verifier's log would only give a helper's number.

use anyhow::anyhow;
use aya::{
    programs::ProgramType,
    sys::{BpfHelper, is_helper_supported},
};

/// The newest that the programs call.
const HELPERS: [(BpfHelper, &str); 5] = [
    (
        BpfHelper::BPF_FUNC_ringbuf_reserve,
        "ring buffers (Linux 5.8)",
    ),
    (
        BpfHelper::BPF_FUNC_redirect_peer,
        "bpf_redirect_peer (Linux 5.10)",
    ),
    (
        BpfHelper::BPF_FUNC_ktime_get_coarse_ns,
        "bpf_ktime_get_coarse_ns (Linux 5.11)",
    ),
    (BpfHelper::BPF_FUNC_check_mtu, "bpf_check_mtu (Linux 5.12)"),
    (BpfHelper::BPF_FUNC_loop, "bpf_loop (Linux 5.17)"),
];

/// For a failure to load. It stays as it is if the kernel lacks nothing, or cannot be asked.
pub(super) fn explain(error: anyhow::Error) -> anyhow::Error {
    let is_missing = |it: &(BpfHelper, &str)| {
        matches!(
            is_helper_supported(ProgramType::SchedClassifier, it.0),
            Ok(false)
        )
    };
    let missing = Vec::from_iter(HELPERS.into_iter().filter(is_missing).map(|it| it.1));
    // Some are hidden from a process that has too few capabilities.
    let release = rustix::system::uname()
        .release()
        .to_string_lossy()
        .into_owned();
    let major = release
        .split('.')
        .next()
        .and_then(|it| it.parse::<u32>().ok());
    if missing.is_empty() || major.is_none_or(|it| it >= 6) {
        return error;
    }
    anyhow!(
        "Linux {release} lacks these eBPF features: {}; use a node image with Linux 6.1 or later",
        missing.join(", ")
    )
}
