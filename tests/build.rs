#[path = "../gateway-ebpf/compile.rs"]
mod compile;

fn main() {
    compile::compile("byway-floor", "floor", &["floor"]);
}
