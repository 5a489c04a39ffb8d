//! Why each option of Slurm's that Muster refuses or ignores does not work.

/// The options' long names, separated by spaces, and their reason.
const REASONS: &[(&str, &str)] = &[
    ("bb bbf", "Muster has no burst buffers"),
    ("cluster-constraint federation sibling", "Muster has no federations"),
    (
        "container container-id",
        "Muster does not run OCI bundles; `--container-image` runs an image",
    ),
    ("context", "Muster sets no SELinux context for a job"),
    ("mcs-label", "Muster has no MCS labels; `--exclusive=user` keeps other users off a node"),
    (
        "reboot delay-boot batch",
        "a job cannot have nodes rebooted, or choose its script's node by features",
    ),
    ("thread-spec", "cores are left to the system whole, with `--core-spec`"),
    ("uid gid", "a command always acts as the user who runs it"),
    ("get-user-env", "only `sbatch` has a script to give a login environment to"),
    ("resv-ports", "only a step reserves ports, with `srun --resv-ports`"),
    ("stepmgr", "the leader places all steps, and their streams never pass it"),
    ("no-allocate no-allocation", "nothing runs on a node or is copied to it outside a job"),
    ("prolog epilog", "run the program before or after `srun` in the script"),
    ("bcast-exclude exclude send-libs", "only the named file is copied, without its libraries"),
    ("nodelist", "a file is copied to all nodes of its job or step"),
    (
        "compress fanout size timeout treewidth threads msg-timeout",
        "it tunes how Slurm's own messages travel",
    ),
    ("cpu-freq gpu-freq", "Muster does not set the frequencies of CPUs or GPUs"),
    ("profile", "Muster writes no HDF5 or InfluxDB profiles"),
    ("accel-bind", "`--gpu-bind` has replaced it"),
    ("slurmd-debug verbose", "there is nothing more to print"),
    ("input-filter", "all tasks of a step share one stream of input"),
    ("cron", "Muster has no `scrontab`"),
    ("completion file", "there is no log of completions apart from the accounting"),
    ("use-local-uid", "the log has each job's uid as well as its user's name"),
    ("pidformat", "`scontrol listpids` lists a step's processes, on its node"),
    ("yaml", "`--json` has the same data, and a reader of YAML reads it"),
];

pub fn reason(long: &str) -> Option<&'static str> {
    REASONS.iter().find(|(names, _)| names.split(' ').any(|name| name == long)).map(|row| row.1)
}
