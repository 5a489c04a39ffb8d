//! GPUs, with a stub for NVML, and with harmless devices under other names for their files.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::process::Command;

use muster_proto::v1::outcome::Kind::NodeFault;
use muster_proto::v1::stop::Cause;
use muster_proto::v1::{
    AdoptRequest, GpuDevice, GpuGroup, GpuRequest, GpuVariables, Hello, Launch, NodeConfig,
    StepResources, gpu_request,
};
use nix::sys::stat::{Mode, SFlag, makedev, mknod};

use crate::rig::{AgentRig, LaunchParts, PATIENCE, wait_until};

crate::tests! {
    Nothing: counted_gpus_keep_the_nodes_indexes,
    Devices: a_job_and_its_steps_open_only_their_own_gpus,
    Devices: a_step_that_declines_gpus_can_open_none,
    Devices: a_type_is_matched_against_the_devices_name,
    Devices: without_autodetect_the_library_stays_closed,
    Devices: an_adopted_login_is_fenced_too,
    Devices: gpus_that_nvml_finds_are_fenced_and_measured,
    Devices: mig_instances_share_their_gpu_and_are_fenced_by_their_capabilities,
    Devices: a_gpu_that_fails_is_named,
    Devices: a_library_that_hangs_holds_nothing_up,
}

/// Prints the numbers of the devices that can be opened, and the variables.
const LOOK: &str = "for n in 0 1 2; do (: <dev/nvidia$n) 2>/dev/null && printf $n; done
    echo \"|$CUDA_VISIBLE_DEVICES|${SLURM_STEP_GPUS-$SLURM_JOB_GPUS}\"";

/// Makes `dev`, in which the GPUs are `/dev/full`, `/dev/random` and `/dev/zero`.
fn with_devices() -> AgentRig {
    let rig = AgentRig::idle();
    fs::create_dir(rig.path("dev")).unwrap();
    for (name, minor) in
        [("nvidia0", 7), ("nvidia1", 8), ("nvidia2", 5), ("null", 3), ("urandom", 9)]
    {
        let path = rig.path("dev").join(name);
        mknod(&path, SFlag::S_IFCHR, Mode::empty(), makedev(1, minor)).unwrap();
        fs::set_permissions(path, Permissions::from_mode(0o666)).unwrap();
    }
    rig
}

/// Configures a node with `count` GPUs. `is_listed` says whether `gres.conf` lists their files.
fn declare(rig: &AgentRig, count: u32, is_listed: bool) {
    let device = |number| GpuDevice {
        more_files: Vec::new(),
        file: rig.path(&format!("dev/nvidia{number}")).display().to_string(),
        near_cpus: Vec::new(),
    };
    let mut site = rig.allocation().site().clone();
    site.node = Some(NodeConfig {
        cpus: 1,
        gpus: vec![GpuGroup { model: String::new(), count }],
        gpu_devices: (0..count).filter(|_| is_listed).map(device).collect(),
        ..NodeConfig::default()
    });
    *rig.controllers[0].site.lock().unwrap() = Some(site);
}

fn redeclare(rig: &AgentRig, change: impl FnOnce(&mut NodeConfig)) {
    change(rig.controllers[0].site.lock().unwrap().as_mut().unwrap().node.as_mut().unwrap());
}

fn given(rig: &AgentRig, gpus: &[u32], mut launch: Launch) -> Launch {
    launch.site = rig.controllers[0].site.lock().unwrap().clone();
    launch.share().gpus = gpus.into();
    launch
}

fn set_gpus(rig: &AgentRig, lines: &str) {
    fs::write(rig.path("draft"), lines).unwrap();
    fs::rename(rig.path("draft"), rig.path("gpus")).unwrap();
}

/// The agent has the stub for NVML, the rig's `dev` for `/dev`, and its `driver`, if it has one, for
/// `/proc/driver`.
fn start_with_closed_stub(rig: &mut AgentRig) -> Hello {
    fs::write(rig.path("nvml.c"), include_str!("nvml.c")).unwrap();
    let mut cc = Command::new("cc");
    cc.args(["-shared", "-fPIC", "-o", "nvml.so", "nvml.c"]).current_dir(rig.path(""));
    assert!(cc.status().unwrap().success());
    let mut agent = Command::new("unshare");
    let script = r#"[ ! -d driver ] || mount --bind driver /proc/driver; mount --bind dev /dev && exec "$@""#;
    agent.args(["--mount", "sh", "-c", script, "sh"]);
    agent.arg(std::env::current_exe().unwrap()).current_dir(rig.path(""));
    agent.env("MUSTER_NVML_LIBRARY", rig.path("nvml.so")).env("STUB_GPUS", rig.path("gpus"));
    rig.start_agent_by(agent)
}

fn start_with_stub(rig: &mut AgentRig) -> Hello {
    let hello = start_with_closed_stub(rig);
    // The first `Hello` usually comes before the library is opened.
    if hello.hardware.as_ref().unwrap().gpus.is_empty() { rig.next_session() } else { hello }
}

/// What the two tasks of a step see, with `--gpus-per-task=1`, in a job that has GPUs 0 and 2.
fn tasks_see(rig: &AgentRig) -> Vec<String> {
    rig.launch(given(rig, &[0, 2], rig.allocation()));
    let mut step =
        given(rig, &[0, 2], rig.step(0, &[0, 1], &format!("({LOOK}) >task$SLURM_PROCID")));
    let gpus = GpuRequest { count: 1, per: gpu_request::Per::Task.into(), model: String::new() };
    step.step_spec().resources = Some(StepResources { gpus: Some(gpus), ..<_>::default() });
    step.step_share().gpus = vec![0, 2];
    rig.run_step(step);
    ["task0", "task1"].map(|file| rig.await_file(file)).into()
}

fn script_sees(rig: &AgentRig, job: u64, gpus: &[u32]) -> String {
    rig.run(given(rig, gpus, rig.job(job, LOOK)));
    rig.read("out").trim().into()
}

fn counted_gpus_keep_the_nodes_indexes() {
    let mut rig = AgentRig::idle();
    declare(&rig, 3, false);
    redeclare(&rig, |node| node.ignores_nvml = true);
    let hardware = rig.start_agent().hardware.unwrap();
    assert!(hardware.cpus > 0 && hardware.memory_mib > 0);
    assert_eq!(hardware.domains.iter().sum::<u32>(), hardware.cpus);
    assert_eq!(script_sees(&rig, 2, &[1]), "|1|1");
    assert_eq!(tasks_see(&rig), ["|0|0", "|2|2"]);
}

fn a_job_and_its_steps_open_only_their_own_gpus() {
    let mut rig = with_devices();
    declare(&rig, 3, true);
    rig.start_agent();
    assert_eq!(script_sees(&rig, 2, &[1]), "1|0|1");
    assert_eq!(script_sees(&rig, 3, &[]), "||");
    assert_eq!(tasks_see(&rig), ["02|0|0", "02|1|2"]);
}

fn a_step_that_declines_gpus_can_open_none() {
    let mut rig = with_devices();
    declare(&rig, 3, true);
    rig.start_agent();
    rig.launch(given(&rig, &[0, 2], rig.allocation()));
    for (id, gpus, expected) in [(0, vec![], "||"), (1, vec![0, 2], "02|0,1|0,2")] {
        let mut step = given(&rig, &[0, 2], rig.step(id, &[0], &format!("({LOOK}) >step{id}")));
        step.environment().variables.push("CUDA_VISIBLE_DEVICES=0,1".into());
        step.step_share().gpus = gpus;
        rig.run_step(step);
        assert_eq!(rig.await_file(&format!("step{id}")), expected);
    }
}

fn a_type_is_matched_against_the_devices_name() {
    let mut rig = with_devices();
    set_gpus(&rig, "0 0 0 0 0\n1 0 0 0 0\n2 0 0 0 0");
    declare(&rig, 2, false);
    let types =
        |models: [&str; 2]| models.map(|model| GpuGroup { model: model.into(), count: 1 }).into();
    redeclare(&rig, |node| {
        node.gpus = types(["model_2", "a100"]);
        node.gpu_variables = Some(GpuVariables { nvidia: true, ..GpuVariables::default() });
    });
    let found = start_with_stub(&mut rig).hardware.unwrap().gpus;
    assert_eq!(Vec::from_iter(found.iter().map(|it| &it.uuid)), ["GPU-2", "GPU-0", "GPU-1"]);
    assert_eq!(script_sees(&rig, 1, &[0]), "2|0|0");
    let wrong = r#"GPU 1 (GPU-0) is "Stub Model 0", not of type a100"#;
    await_trouble(&rig, wrong);
    let outcome = rig.run(given(&rig, &[1], rig.job(2, "true")));
    assert_eq!((outcome.kind(), outcome.detail.as_str()), (NodeFault, wrong));
}

fn without_autodetect_the_library_stays_closed() {
    let mut rig = with_devices();
    set_gpus(&rig, "0 0 0 0 0\n1 0 0 0 0");
    declare(&rig, 2, true);
    redeclare(&rig, |node| node.ignores_nvml = true);
    start_with_closed_stub(&mut rig);
    assert_eq!(script_sees(&rig, 1, &[1]), "12|0|1");
    assert!(!rig.path("open").exists());
    for is_off in [false, true] {
        redeclare(&rig, |node| node.ignores_nvml = is_off);
        rig.hang_up();
        rig.next_session();
        // The agent sends a new `Hello` once it has found the GPUs, or has closed the library.
        assert_eq!(rig.next_session().hardware.unwrap().gpus.is_empty(), is_off);
        wait_until("the library to follow", || rig.path("open").exists() != is_off);
    }
}

fn an_adopted_login_is_fenced_too() {
    let mut rig = with_devices();
    declare(&rig, 3, true);
    rig.start_agent();
    rig.launch(given(&rig, &[1], rig.job(1, "echo >ready; exec sleep 600")));
    rig.await_file("ready");
    let script = format!(r#""$0" be-login . && {LOOK}"#);
    let mut login = Command::new("bash");
    login.args(["-c", &script]).arg(std::env::current_exe().unwrap()).current_dir(rig.path(""));
    assert_eq!(login.env_clear().output().unwrap().stdout, b"1||\n");
}

/// Asks the agent to adopt this process's parent into root's job.
pub fn be_login(folder: &std::path::Path) -> std::process::ExitCode {
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let mut agent = crate::client::dial(runtime.handle(), folder, "n1");
    let request = AdoptRequest { uid: 0, pid: Some(std::os::unix::process::parent_id()) };
    assert!(runtime.block_on(agent.adopt(request)).unwrap().into_inner().moved);
    std::process::ExitCode::SUCCESS
}

fn gpus_that_nvml_finds_are_fenced_and_measured() {
    let mut rig = with_devices();
    // The order of the bus is not that of the minor numbers, and the last is not declared.
    set_gpus(&rig, "1 0 9000 0 0\n0 50 700 0 0\n2 0 0 0 0");
    declare(&rig, 2, false);
    let found = start_with_stub(&mut rig).hardware.unwrap().gpus;
    assert_eq!(Vec::from_iter(found.iter().map(|it| &it.uuid)), ["GPU-1", "GPU-0", "GPU-2"]);
    assert_eq!(script_sees(&rig, 2, &[1]), "0|0|1");

    rig.launch(given(&rig, &[1], rig.job(1, "echo >ready; exec sleep 600")));
    rig.await_file("ready");
    rig.kill_agent();
    start_with_stub(&mut rig);
    // Trouble with the other GPU shows that a survey has been made.
    set_gpus(&rig, "1 0 9000 1 0\n0 50 800 0 0\n2 0 0 0 0");
    await_trouble(&rig, "GPU 0 (/dev/nvidia1, GPU-1) has had an uncorrectable memory error");
    set_gpus(&rig, "1 0 9000 0 15\n0 50 600 0 0\n2 0 0 0 0");
    await_trouble(&rig, "GPU 0 (/dev/nvidia1, GPU-1) is lost");
    rig.stop(1, Cause::Cancelled);
    let usage = rig.outcome().usage.unwrap().gpus.unwrap();
    assert!(usage.busy_ms > 0 && usage.peak_memory_bytes == 800, "{usage:?}");
}

fn await_trouble(rig: &AgentRig, expected: &str) {
    wait_until(expected, || rig.troubles().recv_timeout(PATIENCE).unwrap() == expected);
}

/// The devices 1 and 2 stand for the capabilities of the two instances.
fn mig_instances_share_their_gpu_and_are_fenced_by_their_capabilities() {
    let mut rig = with_devices();
    for folder in ["dev", "driver"] {
        fs::create_dir_all(rig.path(folder).join("nvidia-caps")).unwrap();
    }
    let table =
        "gpu0/gi1/access 1\ngpu0/gi1/ci0/access 2\ngpu0/gi2/access 3\ngpu0/gi2/ci0/access 4\n";
    fs::write(rig.path("driver/nvidia-caps/mig-minors"), table).unwrap();
    for (minor, device) in (1..).zip([1, 1, 2, 2]) {
        let capability = rig.path(&format!("dev/nvidia-caps/nvidia-cap{minor}"));
        symlink(format!("../nvidia{device}"), capability).unwrap();
    }
    set_gpus(&rig, "0 0 0 0 0\n");
    declare(&rig, 2, false);
    start_with_stub(&mut rig);
    assert_eq!(script_sees(&rig, 2, &[0]), "01|MIG-1|0");
    assert_eq!(script_sees(&rig, 3, &[1]), "02|MIG-2|1");
    assert_eq!(script_sees(&rig, 4, &[]), "||");
}

fn a_gpu_that_fails_is_named() {
    let mut rig = with_devices();
    set_gpus(&rig, "0 0 0 0 0");
    declare(&rig, 2, false);
    start_with_stub(&mut rig);
    await_trouble(&rig, "GPU 1 is missing: NVML finds 1 of 2");

    rig.kill_agent();
    declare(&rig, 2, true);
    rig.start_agent();
    fs::remove_file(rig.path("dev/nvidia1")).unwrap();
    let missing = format!("GPU 1 ({}) has no device file", rig.path("dev/nvidia1").display());
    await_trouble(&rig, &missing);
    let outcome = rig.run(given(&rig, &[1], rig.job(1, "true")));
    assert_eq!((outcome.kind(), outcome.detail), (NodeFault, missing));
}

fn a_library_that_hangs_holds_nothing_up() {
    let mut rig = with_devices();
    set_gpus(&rig, "0 0 0 0 0\n1 0 0 0 0\n2 0 0 0 0");
    declare(&rig, 2, false);
    start_with_stub(&mut rig);
    set_gpus(&rig, "0 0 0 0 -1");
    wait_until("the call to hang", || rig.path("hung").exists());
    assert_eq!(script_sees(&rig, 1, &[1]), "1|0|1");
    // Trouble is sent with each heartbeat.
    fs::remove_file(rig.path("dev/nvidia0")).unwrap();
    await_trouble(&rig, "GPU 0 (/dev/nvidia0, GPU-0) has no device file");
}
