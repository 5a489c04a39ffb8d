//! Input and output between a step and its clients, through two agents.

use std::fs;

use muster_proto::step_stream::WINDOW;
use muster_proto::v1::item::Kind;
use muster_proto::v1::outcome::Kind::Ran;
use muster_proto::v1::{Chunk, Route, TerminalSize, route};

use crate::client::StepViewer;
use crate::controller::MockRole;
use crate::rig::{AgentRig, LOGIN, LaunchParts, status, wait_until};

crate::tests! {
    Nothing: input_goes_to_every_task_or_to_one,
    Nothing: streams_resume_when_either_agent_restarts,
    Nothing: a_stalled_reader_stalls_the_task_and_no_signal,
    Nothing: pmi_passes_stalled_streams,
    Nothing: a_stalled_bystander_is_passed_over,
    Nothing: a_terminal_has_job_control_and_can_be_taken_over,
    Nothing: unbuffered_output_is_a_terminal_that_changes_nothing,
    Nothing: a_step_that_nobody_attends_is_killed,
}

fn rig() -> AgentRig {
    let mut rig = AgentRig::holding();
    rig.start_login();
    rig
}

fn input_goes_to_every_task_or_to_one() {
    let rig = rig();
    let only = Some(Route { kind: Some(route::Kind::Rank(1)) });
    for (number, stdin, expected) in [(0, None, "a\na\n"), (1, only, "a\n")] {
        let mut step = rig.step(number, &[0, 1], "cat");
        step.tasks().stdin = stdin;
        let mut srun = StepViewer::new(&rig, LOGIN, number, true);
        srun.input(b"a\n");
        srun.end_input();
        rig.launch(step);
        assert_eq!(srun.finish().text(), expected);
    }
}

/// The login agent reaches the restarted node while no controller leads.
fn streams_resume_when_either_agent_restarts() {
    let mut rig = rig();
    let data = Vec::from_iter((0..3_000_000_u32).flat_map(u32::to_le_bytes));
    rig.launch(rig.step(0, &[0], "cat"));
    let mut srun = StepViewer::new(&rig, LOGIN, 0, true);
    srun.input(&data);
    srun.end_input();
    srun.until("a start", |it| it.stdout.len() > 1 << 20);
    rig.start_login();
    srun.until("the middle", |it| it.stdout.len() > 5 << 20);
    rig.kill_agent();
    rig.controllers[0].set(MockRole::Following);
    rig.agent =
        Some(rig.agent_command(std::process::Command::new("/proc/self/exe")).spawn().unwrap());
    let srun = srun.finish();
    assert!(srun.stdout == data && srun.calls >= 3);
    assert_eq!(srun.ends[0].1, data.len());
    rig.controllers[0].set(MockRole::Leading { term: 2 });
    let hello = rig.next_session();
    assert_eq!(status(&rig.outcome_after(hello)), (Ran, 0, 0));
}

/// Waits until the task whose pid is in the file `pid` is held up in a write, and gives what it wrote.
fn await_stall(rig: &AgentRig, srun: &mut StepViewer) -> u64 {
    let io = format!("/proc/{}/io", rig.await_file("pid"));
    let written = || {
        let counters = fs::read_to_string(&io).unwrap();
        counters.lines().find_map(|line| line.strip_prefix("wchar: ")?.parse::<u64>().ok()).unwrap()
    };
    srun.until("a full window", |it| it.calls > 0 && written() >= WINDOW);
    written()
}

fn a_stalled_reader_stalls_the_task_and_no_signal() {
    let rig = rig();
    rig.launch(rig.step(0, &[0], "echo $$ >pid; exec cat /dev/zero"));
    let mut srun = StepViewer::new(&rig, LOGIN, 0, true);
    srun.is_stalled = true;
    srun.input(&vec![0; 3 * WINDOW as usize]);
    await_stall(&rig, &mut srun);

    rig.launch(rig.step(1, &[0], "head -c 5M /dev/zero"));
    assert_eq!(StepViewer::new(&rig, LOGIN, 1, true).finish().stdout.len(), 5 << 20);
    assert_eq!(status(&rig.outcome()), (Ran, 0, 0));
    assert!(await_stall(&rig, &mut srun) < 2 * WINDOW);

    srun.lanes.urgent.push(Kind::Signal(libc::SIGUSR1 as u32));
    srun.until("the signal", |_| !rig.is_alive("pid"));
    srun.is_stalled = false;
    assert!(srun.finish().stdout.len() as u64 >= WINDOW);
    assert_eq!(status(&rig.outcome()), (Ran, 0, libc::SIGUSR1 as u32));
}

fn pmi_passes_stalled_streams() {
    let rig = rig();
    let script =
        "cat /dev/zero & echo $! >pid; read word <&$PMI_FD; echo $word $PMI_RANK >&$PMI_FD; wait";
    let mut step = rig.step(0, &[3], script);
    step.tasks().pmi = true;
    rig.launch(step);
    let mut srun = StepViewer::new(&rig, LOGIN, 0, true);
    srun.is_stalled = true;
    srun.input(&vec![0; 3 * WINDOW as usize]);
    await_stall(&rig, &mut srun);
    srun.lanes.urgent.push(Kind::Pmi(Chunk { rank: 3, data: "rank\n".into() }));
    srun.until("an answer", |it| !it.pmi.is_empty());
    assert_eq!(srun.pmi, [Chunk { rank: 3, data: "rank 3\n".into() }]);
}

fn a_stalled_bystander_is_passed_over() {
    let rig = rig();
    rig.launch(rig.step(0, &[0], "echo early; read; head -c 8M /dev/zero"));
    let mut srun = StepViewer::new(&rig, LOGIN, 0, true);
    srun.until_output("early");
    let mut bystander = StepViewer::new(&rig, "n1", 0, false);
    bystander.until_output("early");
    srun.input(b"\n");
    assert_eq!(srun.finish().stdout.len(), 6 + (8 << 20));
    assert_eq!(status(&rig.outcome()), (Ran, 0, 0));
}

fn a_terminal_has_job_control_and_can_be_taken_over() {
    let rig = rig();
    let mut step = rig.step(0, &[0], "HISTFILE= exec bash --norc");
    step.tasks().terminal = true;
    step.tasks().terminal_size = Some(TerminalSize { rows: 31, columns: 97 });
    rig.launch(step);
    let mut srun = StepViewer::new(&rig, LOGIN, 0, true);
    srun.input(b"stty size; sh -c 'echo $$ >pid; exec sleep 600'\n");
    srun.until_output("31 97\r\n");
    rig.await_file("pid");
    srun.input(b"\x1a");
    srun.until_output("Stopped");

    // `srun` stays connected but reads no more, as it would behind a dead network.
    let mut sattach = StepViewer::new(&rig, LOGIN, 0, false);
    sattach.until_output("Stopped");
    sattach.lanes.urgent.push(Kind::Resize(TerminalSize { rows: 40, columns: 120 }));
    sattach.input(b"until [[ $(stty size) = '40 120' ]]; do :; done; head -c 2M /dev/zero; exec sh -c 'exit 6'\n");
    assert!(sattach.finish().stdout.len() > 2 << 20);
    assert_eq!(status(&rig.outcome()), (Ran, 6, 0));
    wait_until("the stopped job's end", || !rig.is_alive("pid"));
}

fn unbuffered_output_is_a_terminal_that_changes_nothing() {
    let rig = AgentRig::holding();
    let mut step = rig.step(0, &[0], r"test -t 1 && printf 'a\tb\n' && head -c 1M /dev/zero");
    step.tasks().unbuffered = true;
    assert!(rig.run_step(step).0.stdout == [&b"a\tb\n"[..], &vec![0; 1 << 20]].concat());
}

fn a_step_that_nobody_attends_is_killed() {
    let rig = AgentRig::holding();
    for (number, script, signal) in [(0, "exec sleep 600", 15), (1, "echo unread", 0)] {
        let mut step = rig.step(number, &[0], script);
        step.inactive_limit_s = 1;
        assert_eq!(status(&rig.run(step)), (Ran, 0, signal));
    }
}
