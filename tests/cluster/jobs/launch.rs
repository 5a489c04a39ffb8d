//! What `UsePAM`, `MpiParams` and `PrologFlags=Serial` do to the start of a script or a task.

use std::fs;
use std::process::Command;

use crate::support::{Cluster, MUSTER, wait_for};

crate::tests! {
    That(has_pam): a_pam_session_limits_each_script_and_step_and_is_closed,
    That(has_pam): a_refusal_by_pam_fails_a_step_and_drains_a_scripts_node,
    That(has_pam): a_job_can_be_cancelled_while_a_pam_module_hangs,
    That(has_pam): a_job_enters_the_mount_namespace_of_its_pam_session,
    Nothing: steps_on_one_node_never_share_a_port,
    Nothing: a_site_can_keep_hydra_from_starting_through_srun,
    Nothing: serial_prologs_and_epilogs_take_turns,
}

const NODES: &str = "DefMemPerCPU=100\nNodeName=n[1-2] CPUs=8 RealMemory=800\n\
                     PartitionName=main Nodes=ALL Default=YES\n";

fn has_pam() -> bool {
    let probe = "mount -t tmpfs none /etc/pam.d && \
                 ls /lib*/security /lib/*/security | grep -q pam_namespace";
    let probe = Command::new("unshare").args(["--mount", "sh", "-c", probe]).output();
    probe.is_ok_and(|it| it.status.success())
}

/// A cluster whose daemons see its folder `pam.d` as `/etc/pam.d`.
fn with_pam(lines: &str) -> Cluster {
    let cluster = Cluster::unstarted();
    fs::create_dir(cluster.path("pam.d")).unwrap();
    set_modules(&cluster, lines);
    fs::write(cluster.path("slurm.conf"), format!("{NODES}UsePAM=1\n")).unwrap();
    cluster.sh(&format!(
        "unshare --mount sh -c 'mount --bind pam.d /etc/pam.d && \"$0\" up --conf slurm.conf' '{MUSTER}'"
    ));
    cluster
}

/// In `lines`, `@` stands for the cluster's folder.
fn set_modules(cluster: &Cluster, lines: &str) {
    let lines = lines.replace('@', &cluster.path("").to_string_lossy());
    fs::write(cluster.path("pam.d/slurm"), format!("{lines}\nauth required pam_permit.so\n"))
        .unwrap();
}

/// The limits are what the same files gave on Slurm.
fn a_pam_session_limits_each_script_and_step_and_is_closed() {
    let cluster = with_pam(
        "account required pam_deny.so
         session required pam_exec.so /bin/sh @note
         session required pam_limits.so conf=@limits",
    );
    let log = cluster.path("log");
    let note = format!("echo $PAM_TYPE $PAM_SERVICE $PAM_USER $PAM_RUSER >>{log:?}");
    fs::write(cluster.path("note"), note).unwrap();
    let limits = "root hard nofile 700\nroot soft nofile 600\nroot - priority 19\n";
    fs::write(cluster.path("limits"), limits).unwrap();
    fs::write(cluster.path("show"), "echo $(ulimit -Sn) $(ulimit -Hn) $(nice)").unwrap();

    assert_eq!(cluster.sh("srun -N1 -n2 sh show"), "700 700 19\n700 700 19");
    cluster.sh("sbatch -W --propagate=NONE -o out --wrap 'sh show'");
    assert_eq!(cluster.read("out").trim(), "600 700 19");
    let session = ["open_session slurm root root", "close_session slurm root root"];
    wait_for(4, || cluster.read("log").lines().count());
    let mut expected = [session, session].concat();
    expected.sort();
    assert_eq!(cluster.sh("sort log"), expected.join("\n"));
    assert_eq!(cluster.sh("scontrol show config | awk '/^UsePam/ { print $3 }'"), "yes");
}

fn a_refusal_by_pam_fails_a_step_and_drains_a_scripts_node() {
    let cluster = with_pam("auth required pam_deny.so");
    let ran = cluster.run("srun -n2 -N1 touch ran");
    assert!(ran.code != 0 && ran.err.contains("no PAM session for root: pam_setcred"), "{ran:?}");
    assert_eq!(cluster.sh("sinfo -hR"), "");

    set_modules(&cluster, "session required pam_deny.so");
    let job = cluster.submit("-w n1 --wrap 'touch ran'");
    wait_for(true, || cluster.sh("sinfo -hR -n n1 -o %200E").contains("pam_open_session"));
    wait_for("PENDING", || cluster.sh(&format!("squeue -hj {job} -o %T")));
    assert!(!cluster.path("ran").exists());
}

fn a_job_can_be_cancelled_while_a_pam_module_hangs() {
    let cluster = with_pam("session required pam_exec.so /bin/sh @hang");
    let folder = cluster.path("");
    let hang = format!(
        "cd {folder:?}; echo $PAM_TYPE >>log; while [ -e hang -a ! -e go ]; do sleep 0.05; done"
    );
    fs::write(cluster.path("hang"), hang).unwrap();
    let job = cluster.submit("--wrap 'touch ran'");
    wait_for("open_session", || cluster.read("log").trim().to_owned());
    cluster.sh(&format!("scancel {job}"));
    wait_for("", || cluster.sh("squeue -h"));
    // A session that opens late is closed all the same.
    cluster.sh("touch go");
    wait_for("open_session close_session", || cluster.sh("xargs <log"));
    assert!(!cluster.path("ran").exists());
    assert_eq!(cluster.sh("sinfo -hR"), "");
}

fn a_job_enters_the_mount_namespace_of_its_pam_session() {
    let cluster = with_pam("session required pam_namespace.so");
    // The module reads only /etc/security, so the first job changes that in the daemons' namespace.
    cluster.sh("mkdir private security; touch private/shared
         echo \"$PWD/private none tmpfs\" >security/namespace.conf
         srun mount --bind security /etc/security");
    assert_eq!(cluster.sh("srun sh -c 'touch private/own; ls private'"), "own");
    assert_eq!(cluster.sh("ls private"), "shared");
}

fn steps_on_one_node_never_share_a_port() {
    let cluster = Cluster::with_conf(&format!("{NODES}MpiParams=ports=12000-12005\n"));
    let expand = |text: String| {
        let names = cluster.sh(&format!("scontrol show hostnames '[{text}]'"));
        Vec::from_iter(names.lines().map(|port| port.parse::<u32>().unwrap()))
    };
    let show = "sh -c 'echo $SLURM_STEP_RESV_PORTS'";
    let ports = |options: &str| cluster.sh(&format!("srun {options} {show} | sort -u"));
    assert_eq!(expand(ports("-N2 --ntasks-per-node=3")).len(), 4);
    assert_eq!(expand(ports("-n1 : -n2")).len(), 5);
    assert_eq!(ports("--resv-ports=6"), "12000-12005");
    assert_eq!(ports("--resv-ports=0"), "");
    let ran = cluster.run("srun --resv-ports=7 true");
    assert!(ran.err.contains("Requires more ports than can be reserved"), "{ran:?}");
    assert!(cluster.run("srun --resv-ports=x true").err.contains("--resv-ports"));

    let hold = "srun --resv-ports=4 sh -c 'until [ -e go ]; do sleep 0.05; done'";
    cluster.submit(&format!("-w n1 --wrap \"{hold}\""));
    let held = || cluster.sh("squeue -hs -O ResvPorts:40 | sed '/null/d; s/ *$//'");
    wait_for(true, || !held().is_empty());
    let mut all = [expand(held()), expand(ports("-w n1"))].concat();
    all.sort();
    assert_eq!(all, Vec::from_iter(12000..=12005));
    assert_eq!(ports("-w n2 --resv-ports=6"), "12000-12005");

    let waiter = cluster.submit("-w n1 -o out --wrap 'srun --resv-ports=3 true'");
    wait_for(true, || cluster.read("out").contains("step creation temporarily disabled"));
    cluster.sh("touch go");
    cluster.wait_state(&waiter, "COMPLETED");
}

fn a_site_can_keep_hydra_from_starting_through_srun() {
    let cluster = Cluster::with_settings("MpiParams=disable_slurm_hydra_bootstrap");
    fs::write(cluster.path("show"), "env | grep -oE '^[A-Z_]*(HYDRA|OMPI)[^=]*' | sort >out")
        .unwrap();
    for launch in ["srun sh show", "salloc sh show", "sbatch -W --wrap 'sh show'"] {
        let names = |chosen| cluster.sh(&format!("{chosen} {launch} >/dev/null; xargs <out"));
        assert_eq!(names(""), "OMPI_MCA_plm_slurm_args", "{launch}");
        assert_eq!(
            names("HYDRA_BOOTSTRAP=slurm"),
            "HYDRA_BOOTSTRAP HYDRA_LAUNCHER_EXTRA_ARGS OMPI_MCA_plm_slurm_args",
            "{launch}"
        );
    }
}

fn serial_prologs_and_epilogs_take_turns() {
    let cluster = Cluster::unstarted();
    let hook = cluster.path("hook");
    let script = "echo in >>log; sleep 0.1; echo out >>log";
    fs::write(&hook, format!("#!/bin/sh\ncd {:?}\n{script}\n", cluster.path(""))).unwrap();
    let conf = format!("{NODES}Prolog={hook:?}\nEpilog={hook:?}\nPrologFlags=Serial\n");
    fs::write(cluster.path("slurm.conf"), conf).unwrap();
    cluster.sh(&format!("chmod +x hook; '{MUSTER}' up --conf slurm.conf"));
    cluster.submit("-w n1 --array=1-4 --wrap true");
    wait_for(16, || cluster.read("log").lines().count());
    assert_eq!(cluster.sh("xargs <log"), ["in out"; 8].join(" "));
}
