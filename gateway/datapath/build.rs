#[path = "../../gateway-ebpf/compile.rs"]
mod compile;

fn main() {
    let inputs = ["../../gateway-ebpf", "../../Cargo.toml"];
    compile::compile("byway-ebpf", "byway-programs", &inputs);
}
