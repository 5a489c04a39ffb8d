//! Links the binary so that it starts quickly.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    if std::env::var("CARGO_CFG_TARGET_ENV").is_ok_and(|libc| libc == "gnu") {
        // Relocating the binary would take half of a command's time, and most of a supervisor's
        // private memory. Libraries, the heap and the stack are still placed at random.
        println!("cargo::rustc-link-arg-bins=-no-pie");
        // A C module that `job_submit.lua` loads finds Lua's functions in the binary.
        println!("cargo::rerun-if-changed=lua.symbols");
        let folder = std::env::var("CARGO_MANIFEST_DIR").expect("cargo sets it");
        println!("cargo::rustc-link-arg-bins=-Wl,--dynamic-list={folder}/lua.symbols");
        // With the unwinder in the binary, no command loads `libgcc_s`.
        println!(
            "cargo::rustc-link-arg-bins=-Wl,--push-state,--whole-archive,-l:libgcc_eh.a,--pop-state"
        );
    }
}
