//! Jobs in containers, run by an ordinary user under a real runtime.

mod site;

use std::fs;
use std::time::Duration;

use self::site::{ContainerSite, PASSWORD, USER, has_containers, stalling_proxy};
use crate::jobs::private_dirs;
use crate::jobs::steps::{await_ready, exit_code};
use crate::jobs::steps_mpi::{SRUN_PMIX, sums};
use crate::jobs::steps_terminal::Terminal;
use crate::jobs::x11::{self, Desktop};
use crate::support::trials::TestNeeds;
use crate::support::{source, wait_for};

crate::tests! {
    That(has_mpi): mpi_runs_in_containers_through_a_failover_and_a_restart_of_an_agent,
    That(has_apptainer): apptainer_joins_a_pmix_world_with_no_help,
    That(has_containers): a_containers_options_mean_what_they_do_in_pyxis,
    That(has_containers): a_named_container_is_reused_and_goes_with_its_job,
    That(has_containers): a_container_can_be_saved_or_kept_for_later_jobs,
    That(has_containers): a_failed_or_cancelled_pull_costs_only_its_job,
    That(has_containers): a_containers_paths_give_no_access_that_the_user_lacks,
    That(has_containers): a_container_has_a_terminal_and_signals_and_is_removed_after_a_crash,
    That(has_gpu_fence): a_container_cannot_open_the_other_gpu,
    That(has_x11): a_container_has_its_jobs_display_and_private_shared_memory,
    That(has_containers): a_nodes_enroot_is_used_and_a_node_with_no_runtime_says_so,
}

const IMAGE: &str = "--container-image=./image.sqsh";
/// The tests' folder, as the directory of a container.
const HERE: &str = "--container-mounts=.:/work --container-workdir=/work";

fn has_mpi() -> bool {
    has_containers() && TestNeeds::Programs(&["mpicc.openmpi", "ompi_info"]).is_met()
}

fn has_apptainer() -> bool {
    has_mpi() && TestNeeds::Programs(&["apptainer"]).is_met()
}

fn has_x11() -> bool {
    has_containers() && TestNeeds::Programs(x11::TOOLS).is_met()
}

fn has_gpu_fence() -> bool {
    has_containers() && TestNeeds::Cgroups.is_met()
}

fn mpi_runs_in_containers_through_a_failover_and_a_restart_of_an_agent() {
    let mut site = ContainerSite::prepare(true).started("", "");
    let (registry, digest) = site.serve_image();
    let cluster = &site.cluster;
    let image = format!("{registry}#app:1");
    let mut srun = site
        .spawn(&format!("{SRUN_PMIX} -N2 -n3 --container-image=ann@{image} {HERE} sum >out 2>err"));
    for (ready, file) in [(3, "start"), (6, "finish")] {
        await_ready(cluster, ready);
        cluster.kill(&cluster.leader());
        cluster.kill("n2");
        fs::write(cluster.path(file), "").unwrap();
        cluster.up();
    }
    assert_eq!((exit_code(&mut srun), cluster.sh("sort out")), (0, sums(3)));
    assert_eq!(cluster.read("err").matches(&format!("container: pulling {image}")).count(), 1);

    let row = format!("COMPLETED|{image}|{digest}");
    wait_for(format!("{row}\n{row}"), || {
        cluster.sh("sacct -anP -o State,Container,ContainerDigest")
    });
    assert!(cluster.sh("muster log show --json").contains(&digest));
    assert_eq!(cluster.run(&format!("grep -rl {PASSWORD} \"$MUSTER_DIR\"")).out, "");

    let as_root = format!("{SRUN_PMIX} -N2 --container-remap-root {IMAGE} {HERE} sum");
    assert_eq!(site.sh(&format!("({as_root}) | sort")), sums(2));
    site.assert_clean();
}

fn apptainer_joins_a_pmix_world_with_no_help() {
    let site = ContainerSite::prepare(true).started("", "");
    let script = "#!/bin/sh\nexec apptainer -q exec --userns --bind .:/work --pwd /work root sum";
    fs::write(site.cluster.path("rank"), script).unwrap();
    let ranks = site.sh(&format!("touch start finish; ({SRUN_PMIX} -N2 -n3 sh rank) | sort"));
    assert_eq!(ranks, sums(3));
}

fn a_containers_options_mean_what_they_do_in_pyxis() {
    let mut site = ContainerSite::start();
    let (registry, _) = site.serve_image();
    let image = format!("--container-image={registry}/app:1");
    let look = r#"sh -c 'echo $(id -u) $PWD $A $B $C $LANG. $FROM_ENTRYPOINT.; touch /new || echo read-only'"#;
    let srun = |options: &str| site.run(&format!("A=job B=job C=job LANG=C srun {options} {look}"));
    assert_eq!(srun(&image).out, format!("{USER} /work image image job . .\nread-only"));

    // The layer is cached by now, so the registry is not asked for it again.
    site.cluster.sh("find registry -name data -size +100k -delete");
    let all = srun(&format!(
        "{image} --container-env=A,LANG --container-workdir=/etc --container-remap-root \
         --container-writable --container-entrypoint --container-entrypoint-log"
    ));
    assert_eq!(all.out, "0 /etc job image job C. yes.");
    assert!(all.err.lines().any(|line| line == "entrypoint"), "{all:?}");

    let mounts = site.sh(&format!(
        "mkdir 'a b'; echo mine >'a b/file'; echo at home >~/file
         srun -n2 -N1 {IMAGE} --container-mount-home '--container-mounts=./a b:/in:ro,tmpfs:/shared' sh -c '
             touch /shared/$SLURM_PROCID
             until [ -e /shared/0 -a -e /shared/1 ]; do sleep 0.02; done
             touch /in/other || echo $(cat /in/file ~/file)'"
    ));
    assert_eq!(mounts, "mine at home\nmine at home");

    // `salloc` hands its options on, a variable stands for an option, and a script runs inside.
    assert_eq!(site.sh(&format!("salloc -Q {IMAGE} srun cat /etc/marker")), "inside");
    assert_eq!(site.sh("PYXIS_CONTAINER_IMAGE=./image.sqsh srun cat /etc/marker"), "inside");
    let script = format!(
        "#!/bin/sh\n#SBATCH --container-image {registry}\\#app:1 --container-remap-root\n\
         touch /tmp/file && chown 7:7 /tmp/file && cat /etc/marker"
    );
    fs::write(site.cluster.path("script"), script).unwrap();
    let job = site.sh("sbatch --parsable -W -o out -e err script");
    assert_eq!(site.cluster.read("out"), "inside");
    assert_eq!(site.cluster.account(&job, "Container"), format!("{registry}#app:1"));

    let ignored = site.run("srun --container-workdir=/none true");
    assert!(ignored.code == 0 && ignored.err.contains("have no effect"), "{ignored:?}");
    site.refuses(&format!("srun {IMAGE} --container-workdir=/none ls"), "cannot enter /none");
    site.assert_clean();
}

fn a_named_container_is_reused_and_goes_with_its_job() {
    let site = ContainerSite::start();
    let steps = format!(
        "set -e
         srun {IMAGE} --container-name=c --container-writable sh -c 'echo kept >/note'
         srun --container-name=c cat /note
         srun --container-name=c:exec ls 2>&1 | grep -om1 'no container named c is running'
         srun {IMAGE} --container-name=c:create ls 2>&1 | grep -om1 'exists already'
         srun --overlap --container-name=c {HERE} sh -c '
             echo running >/tmp/note; echo >ready; until [ -e go ]; do sleep 0.02; done' &
         until [ -e ready ]; do sleep 0.02; done
         srun --overlap --container-name=c sh -c 'cat /tmp/note; id -u'
         srun --overlap --container-name=c:no_exec sh -c 'test ! -e /tmp/note'
         touch go; wait"
    );
    fs::write(site.cluster.path("steps"), steps).unwrap();
    assert_eq!(
        site.sh("salloc -Q bash steps"),
        format!("kept\nno container named c is running\nexists already\nrunning\n{USER}")
    );
    let digest = site.sh("sha256sum image.sqsh | cut -c-64");
    let reused = site.sh("sacct -nP -j 1.1 -o Container,ContainerDigest");
    assert_eq!(reused, format!("./image.sqsh|sha256:{digest}"));
    site.assert_clean();
    site.refuses("srun -w n1 --container-name=c ls", "n1 has no container named c");
}

fn a_container_can_be_saved_or_kept_for_later_jobs() {
    let site = ContainerSite::prepare(false).started(",container_scope=global", "");
    let change = "--container-writable sh -c 'echo changed >/etc/marker'";
    let read = |options: &str| site.sh(&format!("srun -w n1 {options} cat /etc/marker"));
    site.sh(&format!("srun -N2 {IMAGE} --container-save=by-step {change}"));
    site.refuses(&format!("srun {IMAGE} --container-save=by-step typo"), "was not saved");
    assert_eq!(read("--container-image=./by-step"), "changed");
    site.sh(&format!(
        "sbatch -W {IMAGE} --container-save=by-script --container-writable --wrap 'echo script >/etc/marker'"
    ));
    assert_eq!(read("--container-image=./by-script"), "script");
    assert_eq!(site.run(&format!("sbatch -W {IMAGE} --container-save=no/file --wrap ls")).code, 1);
    site.assert_clean();

    site.sh(&format!("srun -w n1 {IMAGE} --container-name=c {change}"));
    assert_eq!(read("--container-name=c"), "changed");
}

fn a_failed_or_cancelled_pull_costs_only_its_job() {
    let mut site = ContainerSite::start();
    let (registry, _) = site.serve_image();
    let cluster = &site.cluster;
    site.refuses(&format!("srun -N2 -n4 --container-image={registry}#none ls"), "cannot pull");
    let row = format!("FAILED|{registry}#none|");
    wait_for(format!("{row}\n{row}"), || {
        site.sh("sacct -nP -j 1 -o State,Container,ContainerDigest")
    });
    assert!(site.sh("muster why 1").contains("check the image"));
    site.refuses("srun --container-image=./slurm.conf ls", "cannot unpack");
    let refused = site.run(&format!("srun --container-image=ann:{PASSWORD}@{registry}#app:1 ls"));
    assert!(refused.code != 0 && !refused.err.contains(PASSWORD), "{refused:?}");

    let (proxy, stalls) = stalling_proxy(registry);
    site.log_in(&proxy);
    let image = format!("--container-image={proxy}#app:1");
    let submissions =
        [format!("{image} --wrap ls"), format!("--wrap 'srun {image} --container-name=c ls'")];
    for submission in submissions {
        let job = site.sh(&format!("sbatch --parsable -o out {submission}"));
        stalls.recv_timeout(Duration::from_secs(60)).unwrap();
        wait_for(true, || cluster.read("out").contains("container: pulling"));
        assert!(site.sh("squeue -hO Container:99; squeue -s -hO Container:99").contains(&proxy));
        site.sh(&format!("scancel {job}"));
        cluster.wait_state(&job, &format!("CANCELLED by {USER}"));
        site.assert_clean();
    }
}

fn a_containers_paths_give_no_access_that_the_user_lacks() {
    let site = ContainerSite::start();
    site.cluster.sh(
        "mkdir -m 755 closed; echo secret >closed/file; cp image.sqsh closed; chmod 600 closed/*
         mkdir -m 700 hidden; mkdir hidden/open; echo secret >hidden/open/file",
    );
    let root = format!("srun {IMAGE} --container-remap-root --container-writable");
    let denied = "ermission denied";
    site.refuses(&format!("{root} --container-mounts=./closed:/in cat /in/file"), denied);
    site.refuses(&format!("{root} --container-mounts=./closed:/in touch /in/new"), denied);
    site.refuses(&format!("{root} --container-mounts=./hidden/open:/in cat /in/file"), denied);
    site.refuses("srun --container-image=./closed/image.sqsh ls", denied);
    site.refuses(
        &format!("{root} --container-save=closed/file ls"),
        "was not saved to closed/file",
    );
    site.sh(&format!("ln -s closed/file link; {root} --container-save=link ls"));
    assert_eq!(site.cluster.sh("ls -A closed; cat closed/file"), "file\nimage.sqsh\nsecret");
    site.assert_clean();
}

fn a_container_has_a_terminal_and_signals_and_is_removed_after_a_crash() {
    let site = ContainerSite::start();
    let cluster = &site.cluster;
    let as_user =
        format!("env HOME=\"$PWD/home\" setpriv --reuid {USER} --regid {USER} --clear-groups");
    let mut first = Terminal::run(cluster, &format!("{as_user} srun {IMAGE} --pty bash --norc"));
    first.ask("kept=$(cat /etc/marker); tty", "/dev/pts/");
    first.press("sh -c 'echo sleep$0; exec sleep 300' ing\r");
    first.expect("sleeping");
    first.press("\x03");
    first.ask("echo status $?", "status 130");
    drop(first.master);
    assert_eq!(exit_code(&mut first.child), 129);
    let mut second = Terminal::run(cluster, &format!("{as_user} sattach 1.0"));
    second.ask("echo $kept", "inside");
    second.press("exit 0\r");
    assert_eq!(exit_code(&mut second.child), 0);

    let script = "trap \"echo >>ready\" USR1; echo $PPID >supervisor; echo >ready; while :; do sleep 0.02; done";
    let job = site.sh(&format!("sbatch --parsable --no-requeue {IMAGE} {HERE} --wrap '{script}'"));
    await_ready(cluster, 1);
    site.sh(&format!("scancel -b -s USR1 {job}"));
    await_ready(cluster, 2);
    cluster.sh("kill -9 $(cat supervisor)");
    cluster.wait_state(&job, "NODE_FAIL");
    site.assert_clean();
}

fn a_container_cannot_open_the_other_gpu() {
    let site = ContainerSite::start();
    let at = |name| site.cluster.path(name).display().to_string();
    let specification = format!(
        "cdiVersion: 0.5.0\nkind: nvidia.com/gpu\ndevices:
- {{name: '0', containerEdits: {{env: [GPU=first], deviceNodes: [{{path: /dev/full}}]}}}}
- {{name: '1', containerEdits: {{env: [GPU=second], deviceNodes: [{{path: /dev/random}}]}}}}
containerEdits:
  mounts: [{{hostPath: {}, containerPath: /usr/lib/libcuda.so, options: [ro, nosuid, nodev, bind]}}]
  hooks: [{{hookName: createContainer, path: /bin/sh, args: [sh, -c, 'cat >{}']}}]",
        at("driver"),
        at("home/state")
    );
    site.cluster.sh("mkdir cdi; echo driver >driver");
    fs::write(at("cdi/gpus.yaml"), specification).unwrap();
    let look = "sh -c 'for it in full random; do (: </dev/$it) && echo $it; done
        echo /$CUDA_VISIBLE_DEVICES; [ -z $GPU ] || echo $GPU $(cat /usr/lib/libcuda.so)'";
    let srun = |options: &str| site.sh(&format!("srun -w n1 {IMAGE} {options} {look}"));
    site.cluster.started("-w n1 --gres=gpu:1", "true");
    let seen = srun("--gres=gpu:1 --container-remap-root");
    assert!(seen.starts_with("random\n/0"), "{seen}");
    assert_eq!(srun(""), "/");
    // Under enroot, its own hook brings the driver.
    if !TestNeeds::Programs(&["enroot"]).is_met() {
        assert_eq!(seen, "random\n/0\nsecond driver");
        assert!(site.cluster.read("home/state").contains("\"bundle\""));
    }
}

fn a_container_has_its_jobs_display_and_private_shared_memory() {
    let site = ContainerSite::prepare(false);
    site.cluster.sh("echo AutoBasePath=true BasePath=$PWD/base Dirs=/dev/shm >job_container.conf");
    let site = site.started(&format!("\n{}", private_dirs::SETTING), "");
    let desktop = Desktop::start(&site.cluster);
    site.cluster.sh("chmod a+r xauth");
    let steps = format!(
        "srun touch /dev/shm/own
         srun {IMAGE} sh -ec 'ls /dev/shm; xwd -root -silent >/dev/null; echo $DISPLAY'"
    );
    fs::write(site.cluster.path("steps"), steps).unwrap();
    let seen = site.sh(&format!("{} salloc -Q --x11 bash -e steps", desktop.variables));
    assert!(seen.starts_with("own\nlocalhost:"), "{seen}");
    site.assert_clean();
}

fn a_nodes_enroot_is_used_and_a_node_with_no_runtime_says_so() {
    let site = ContainerSite::prepare(false);
    site.cluster.sh(
        "mkdir bin; for it in bash install mkdir mksquashfs mount pivot_root unshare unsquashfs; do
             ln -s $(type -P $it) bin; done",
    );
    let site = site.started("", "PATH=$PWD/bin");
    site.refuses(&format!("srun {IMAGE} ls"), "install enroot there, or these packages:");

    let stand_in = source("tests/cluster/jobs/containers/enroot");
    fs::copy(stand_in, site.cluster.path("bin/enroot")).unwrap();
    let steps = format!(
        "PMIX_MCA_gds=hash srun --container-name=c {IMAGE} sh -c \"echo \\$FROM_HOOK\"; ls ~/enroot
         srun --container-name=c --container-save=saved cat /etc/marker; test -s saved"
    );
    let seen = site.sh(&format!("salloc -Q --no-container-mount-home {IMAGE} bash -ec '{steps}'"));
    assert!(seen.starts_with("home=n\npyxis_2_c.") && seen.ends_with("\ninside"), "{seen}");
    site.assert_clean();
}
