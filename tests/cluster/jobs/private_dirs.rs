//! A private `/tmp` and `/dev/shm` for each job. The cluster's own folder is below the node's `/tmp`.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use tempfile::TempDir;

use crate::jobs::steps_mpi::PROGRAM;
use crate::support::{Cluster, MUSTER, wait_for};

crate::tests! {
    Root: two_jobs_on_a_node_cannot_see_each_others_tmp,
    Root: a_crash_leaves_no_private_folder_behind,
    Programs(&["unshare", "nsenter"]): a_later_mount_shows_through_unless_shared_is_false,
    Programs(&["mpicc.openmpi"]): pmix_works_in_a_private_tmp,
}

const USER: u32 = 61001;
pub const SETTING: &str = "JobContainerType=job_container/tmpfs\nPrologFlags=Contain";
const SITE: &str = "KillWait=1\nDefMemPerCPU=100\nSlurmdParameters=config_overrides
    NodeName=n[1-3] CPUs=8 RealMemory=2000\nPartitionName=main Nodes=ALL Default=YES";

/// A cluster whose `BasePath` is `base` in its folder, and a folder that jobs do see.
struct PrivateSite {
    cluster: Cluster,
    shared: TempDir,
}

impl PrivateSite {
    /// `$SHARED` in the lines of `job_container.conf` is the shared folder.
    fn unstarted(lines: &str, settings: &str) -> Self {
        let cluster = Cluster::unstarted();
        let shared = tempfile::tempdir_in("/var/tmp").unwrap();
        fs::set_permissions(&shared, Permissions::from_mode(0o1777)).unwrap();
        let site = Self { cluster, shared };
        let base = site.cluster.path("base");
        let file = format!("AutoBasePath=true\nBasePath={}\n{lines}\n", base.display());
        fs::write(site.cluster.path("job_container.conf"), site.expand(&file)).unwrap();
        let main = site.expand(&format!("{SITE}\n{SETTING}\n{settings}\n"));
        fs::write(site.cluster.path("slurm.conf"), main).unwrap();
        site
    }

    fn up(self) -> Self {
        self.sh(&format!("'{MUSTER}' up --conf slurm.conf"));
        self
    }

    fn expand(&self, text: &str) -> String {
        text.replace("$SHARED", &self.shared.path().display().to_string())
    }

    #[track_caller]
    fn sh(&self, script: &str) -> String {
        self.cluster.sh(&self.expand(script))
    }

    #[track_caller]
    fn as_user(&self, script: &str) -> String {
        let ran = self.cluster.run_as(USER, &self.expand(&format!("set -e; cd $SHARED\n{script}")));
        assert_eq!(ran.code, 0, "{script}\n{ran:?}");
        ran.out
    }

    fn allocate(&self, node: &str) -> String {
        self.as_user(&format!("salloc --no-shell -w {node} 2>&1 | grep -oP 'Granted.* \\K\\d+'"))
    }

    #[track_caller]
    fn inside(&self, job: &str, script: &str) -> String {
        self.as_user(&format!("srun --jobid={job} bash -ec '{script}'"))
    }
}

fn two_jobs_on_a_node_cannot_see_each_others_tmp() {
    let lines = "Dirs=/tmp,/dev/shm,$SHARED/scratch\nNodeName=n3 BasePath=none";
    let site = PrivateSite::unstarted(lines, "");
    site.sh("mkdir $SHARED/scratch $SHARED/precious; echo kept >$SHARED/precious/file");
    let site = site.up();
    let name = site.shared.path().file_name().unwrap().display().to_string();
    let files = format!("/tmp/{name} /dev/shm/{name} $SHARED/scratch/{name}");
    let read = format!("cat {files} 2>/dev/null | xargs");

    let [first, second] = ["n1", "n1"].map(|node| site.allocate(node));
    site.inside(&first, &format!("echo one | tee {files}"));
    assert_eq!(site.inside(&second, &read), "");
    site.inside(&second, &format!("echo two | tee {files}"));
    assert_eq!(site.as_user(&read), "");
    let modes = site.inside(&first, "stat -c %u:%a $SHARED/scratch /dev/shm /tmp | xargs");
    assert_eq!(modes, format!("{USER}:700 0:1777 0:1777"));

    site.cluster.kill("n1");
    site.cluster.up();
    assert_eq!(site.inside(&first, &read), "one one one");
    let nested =
        "sbcast /etc/passwd /tmp/copy; srun --overlap cmp /etc/passwd /tmp/copy; echo same";
    assert_eq!(site.inside(&second, nested), "same");

    // The job cannot see its working directory, and its output is there all the same.
    let here = site.cluster.path("").display().to_string();
    site.as_user(&format!("cd {here}; sbatch -W -w n1 -o out --wrap 'pwd; srun -o {here}/%t pwd'"));
    assert!(site.cluster.read("out").contains("going to /tmp instead\n/tmp"));
    assert_eq!(site.cluster.read("0"), "/tmp");
    site.as_user(&format!(
        "ln -s {here} link; sbatch -W -w n1 -o link/far -e /dev/null --wrap 'echo kept'"
    ));
    assert_eq!(site.cluster.read("far"), "kept");
    assert_eq!(site.sh("srun -w n3 pwd"), here.trim_end_matches('/'));

    let traps = "cd /tmp; ln -s $SHARED/precious link; ln -s $SHARED/precious/file file
        mkdir closed; touch closed/file; chmod 0 closed; mkdir -p $(printf deep/%.0s {1..2000})";
    site.inside(&first, traps);
    site.sh(&format!("scancel {first} {second}"));
    wait_for("", || site.sh("ls -A base"));
    assert_eq!(site.sh("cat $SHARED/precious/file; ls $SHARED/scratch"), "kept");
    assert_eq!(site.sh("sinfo -hR"), "");
}

/// Notes its name, whether it is inside the job's namespace, and what it finds there.
const HOOK: &str = r#"#!/bin/bash
name=${0##*/}
[[ -e $SHARED/fail-$name ]] && exit 3
[[ -e $SHARED/scratch/outside ]] && place=outside || place=inside
[[ $name = CloneNSScript ]] && nsenter --mount="$SLURM_NS" touch $SHARED/scratch/made
echo $name $place ${SLURM_NS:+$(nsenter --mount="$SLURM_NS" ls $SHARED/scratch)} \
    $([[ -d $SLURM_JOB_MOUNTPOINT_SRC ]] && echo source) >>$SHARED/log
"#;

fn a_crash_leaves_no_private_folder_behind() {
    let keys =
        |keys: &[&str]| String::from_iter(keys.iter().map(|it| format!("{it}=$SHARED/{it}\n")));
    let of_file = ["InitScript", "CloneNSScript", "CloneNSEpilog"];
    let of_main = ["Prolog", "TaskProlog", "TaskEpilog", "Epilog"];
    let site =
        PrivateSite::unstarted(&(keys(&of_file) + "Dirs=/tmp,$SHARED/scratch"), &keys(&of_main));
    for name in of_file.iter().chain(&of_main) {
        let path = site.shared.path().join(name);
        fs::write(&path, site.expand(HOOK)).unwrap();
        fs::set_permissions(&path, Permissions::from_mode(0o755)).unwrap();
    }
    site.sh("cd $SHARED; mkdir scratch; touch scratch/outside; install -m666 /dev/null log");
    let site = site.up();
    let log = || site.sh("cat $SHARED/log");

    site.as_user("srun -w n1 true");
    let whole = "Prolog outside\nInitScript outside source\nCloneNSScript outside made source\n\
                 TaskProlog inside\nTaskEpilog inside\nCloneNSEpilog outside made source\nEpilog outside";
    wait_for(whole, log);

    // The supervisor is killed under a live agent.
    let submit =
        "sbatch --parsable --no-requeue -w n1 --wrap 'echo $PPID >pid; touch /tmp/file; sleep 300'";
    let start = || {
        site.sh("rm -f $SHARED/pid; : >$SHARED/log");
        site.as_user(submit);
        wait_for(true, || site.sh("find base -name file").ends_with("_tmp/file"));
    };
    start();
    site.sh("kill -9 $(cat $SHARED/pid)");
    wait_for(true, || log().ends_with("CloneNSEpilog outside source\nEpilog outside"));
    assert_eq!(site.sh("ls -A base"), "");

    // The crash takes the spool's record too. Of what is in `BasePath`, only the job's folder goes.
    start();
    site.cluster.kill("n1");
    site.sh("kill -9 $(cat $SHARED/pid); rm \"$MUSTER_DIR\"/spool/n1/*/private-dirs");
    site.sh("mkdir -m700 base/999; muster up");
    site.as_user("srun -w n1 true");
    wait_for("999", || site.sh("ls -A base"));

    site.sh("touch $SHARED/fail-InitScript");
    let failed = site.cluster.run("srun -w n2 true");
    assert!(failed.code != 0 && failed.err.contains("InitScript"), "{failed:?}");
    let job = site.as_user("sbatch --parsable -w n2 --wrap true");
    wait_for("PENDING 0", || site.sh(&format!("squeue -h -j {job} -o '%T %Q'")));
    assert_eq!(site.sh("sinfo -hR"), "");
    wait_for("999", || site.sh("ls -A base"));
}

fn a_later_mount_shows_through_unless_shared_is_false() {
    let site = PrivateSite::unstarted("NodeName=n2 Shared=false", "");
    site.sh(&format!(
        "mkdir -p $SHARED/auto/home
         unshare --mount sh -ec 'mount --bind $SHARED/auto $SHARED/auto; mount --make-shared $SHARED/auto
             \"{MUSTER}\" up --conf slurm.conf'"
    ));
    let jobs = ["n1", "n2"].map(|node| site.allocate(node));
    let agent = site.cluster.read(site.cluster.local.pid_file("n1"));
    site.sh(&format!(
        "nsenter --mount --target {agent} sh -ec 'mount -t tmpfs none $SHARED/auto/home
             touch $SHARED/auto/home/late'"
    ));
    assert_eq!(jobs.map(|job| site.inside(&job, "ls auto/home")), ["late", ""]);
    let mounts = fs::read_to_string(format!("/proc/{agent}/mountinfo")).unwrap();
    assert!(!mounts.contains("/base/"), "a job's mounts have reached the node:\n{mounts}");
}

fn pmix_works_in_a_private_tmp() {
    let site = PrivateSite::unstarted("", "").up();
    fs::write(site.shared.path().join("sum.c"), PROGRAM).unwrap();
    let sums = site.as_user(
        "mpicc.openmpi -o sum sum.c; touch start finish
         export OMPI_MCA_pml=ob1 OMPI_MCA_btl=self,vader,tcp OMPI_MCA_btl_tcp_if_include=lo
         srun --mpi=pmix -N2 -n3 ./sum | sort",
    );
    assert_eq!(sums, "0 of 3: 3\n1 of 3: 3\n2 of 3: 3");
    wait_for("", || site.sh("ls -A base"));
}
