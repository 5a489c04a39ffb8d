//! The keys of `slurm.conf` for what a script or a task is given as it starts: a PAM session, ports,
//! the variables for `mpirun`, and an X11 cookie.

use muster_proto::v1::Config;

use super::layout::steps;
use crate::config::table::key::{ConfigKey, put, shown_key, unsupported};
use crate::config::table::value::{ValueError, boolean, either, is_any, joined, list};
use crate::syntax::{ports, without_prefix};

const NO_HYDRA: &str = "disable_slurm_hydra_bootstrap";
const X11_HOME: &str = "home_xauthority";

pub const KEYS: &[ConfigKey<Config>] = &[
    shown_key("MpiParams", mpi_parameters, show_mpi_parameters),
    shown_key(
        "UsePam",
        |c, v| put(&mut c.uses_pam, boolean(v)),
        |c| either(c.uses_pam, "yes", "no"),
    ),
    shown_key("X11Parameters", x11_parameters, |c| either(c.x11_uses_home, X11_HOME, "(null)")),
];

fn mpi_parameters(config: &mut Config, text: &str) -> Result<(), ValueError> {
    let (mut range, mut skips_hydra, mut others) = (None, false, Vec::new());
    for option in list(text) {
        match without_prefix(option, "ports=") {
            Some(given) => range = Some(ports::parse(given)?),
            None if is_any(option, &[NO_HYDRA]) => skips_hydra = true,
            None => others.push(option),
        }
    }
    config.mpi_ports = range;
    if skips_hydra || config.step_defaults.is_some() {
        steps(config).skips_hydra = skips_hydra;
    }
    unsupported(others)
}

fn show_mpi_parameters(config: &Config) -> Option<String> {
    let range = config.mpi_ports.map(|range| format!("ports={}", ports::format(&[range])));
    let skips_hydra = config.step_defaults.as_ref().is_some_and(|steps| steps.skips_hydra);
    joined(range.into_iter().chain(skips_hydra.then(|| NO_HYDRA.into())))
}

fn x11_parameters(config: &mut Config, text: &str) -> Result<(), ValueError> {
    config.x11_uses_home = list(text).any(|option| is_any(option, &[X11_HOME]));
    unsupported(list(text).filter(|option| !is_any(option, &[X11_HOME])))
}
