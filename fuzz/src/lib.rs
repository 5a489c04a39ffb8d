//! What `fuzz/run` fuzzes. A target takes any bytes, and fails by panicking.

mod decide;
mod parsers;

pub struct FuzzTarget {
    pub name: &'static str,
    pub run: fn(&[u8]),
    pub seeds: fn() -> Vec<Vec<u8>>,
}

pub const TARGETS: [FuzzTarget; 2] = [
    FuzzTarget { name: "parsers", run: parsers::run, seeds: parsers::seeds },
    FuzzTarget { name: "decide", run: decide::run, seeds: decide::seeds },
];

#[test]
fn each_target_passes_its_seeds_and_some_changes_to_them() {
    let mut rng = fastrand::Rng::with_seed(1);
    for FuzzTarget { run, seeds, .. } in TARGETS {
        for mut input in seeds() {
            for _ in 0..8 {
                run(&input);
                let place = rng.usize(..input.len());
                input[place] = rng.u8(..);
            }
        }
    }
}
