//! Runs the target that `MUSTER_FUZZ_TARGET` names, and first puts its seeds in the folder `corpus`.

#![no_main]

use std::sync::LazyLock;

use muster_fuzz::{TARGETS, Target};

static TARGET: LazyLock<&Target> = LazyLock::new(|| {
    let name = std::env::var("MUSTER_FUZZ_TARGET").unwrap_or_default();
    TARGETS.iter().find(|target| target.name == name).expect("there is no such target")
});

fn sow() {
    for (number, seed) in (TARGET.seeds)().into_iter().enumerate() {
        std::fs::write(format!("corpus/seed-{number}"), seed).expect("cannot write a seed");
    }
}

libfuzzer_sys::fuzz_target!(init: sow(), |input: &[u8]| (TARGET.run)(input));
