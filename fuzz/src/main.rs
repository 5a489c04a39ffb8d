//! Runs the target that `MUSTER_FUZZ_TARGET` names, and first puts its seeds in the folder `corpus`.

#![no_main]

use std::sync::LazyLock;

use muster_fuzz::{FuzzTarget, TARGETS};

static TARGET: LazyLock<&FuzzTarget> = LazyLock::new(|| {
    let name = std::env::var("MUSTER_FUZZ_TARGET").unwrap_or_default();
    TARGETS.iter().find(|target| target.name == name).expect("there is no such target")
});

fn write_seeds() {
    for (number, seed) in (TARGET.seeds)().into_iter().enumerate() {
        std::fs::write(format!("corpus/seed-{number}"), seed).expect("cannot write a seed");
    }
}

libfuzzer_sys::fuzz_target!(init: write_seeds(), |input: &[u8]| (TARGET.run)(input));
