//! Links the binary at a fixed address. Relocating it would take half of a command's time, and most of a
//! supervisor's private memory. Libraries, the heap and the stack are still placed at random.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    if std::env::var("CARGO_CFG_TARGET_ENV").is_ok_and(|libc| libc == "gnu") {
        println!("cargo::rustc-link-arg-bins=-no-pie");
    }
}
