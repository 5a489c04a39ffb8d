//! Tests of the job specifications that directives, variables and options produce.

use std::collections::BTreeSet;
use std::os::unix::ffi::OsStringExt;

use muster_proto::v1::{Environment, Resources, gpu_request, memory};
use proptest::prelude::*;

use super::script::ScriptOrigin;
use super::*;
use crate::views::builders::{any_line, parse, seeded};

fn settings(header: &str, variables: &[(&str, &str)], line: &str) -> Result<SbatchSettings, Exit> {
    let script = BatchScript::read(
        ScriptOrigin::File("job.sh".into()),
        format!("#!/bin/sh\n{header}\n").as_bytes(),
    )?;
    let variable = |name: &str| {
        variables.iter().find(|(known, _)| *known == name).map(|(_, value)| value.into())
    };
    let words = Vec::from_iter(line.split_whitespace().map(OsString::from));
    merge_option_sources(&command(), &script, variable, &job::split_components(&command(), &words)?)
}

fn spec(header: &str, variables: &[(&str, &str)], line: &str) -> Result<JobSpec, Exit> {
    settings(header, variables, line)?.job.finish("job.sh", Path::new("/home/ada"), drop)
}

fn resources(line: &str) -> Resources {
    spec("", &[], line).unwrap().resources.unwrap()
}

fn environment(line: &str) -> Environment {
    let own = [
        ("A", &b"\xff"[..]),
        ("BASH_FUNC_module%%", b"() {\n:\n}"),
        ("SLURM_CONF", b"c"),
        ("SLURM_UMASK", b"027"),
    ];
    let own = own.into_iter().map(|(name, value)| (name.into(), OsString::from_vec(value.into())));
    settings("", &[], line).unwrap().inheritance.for_job(own).unwrap()
}

#[test]
fn the_table_is_consistent() {
    let options = command().options;
    let names: BTreeSet<_> = options.iter().map(|option| option.long).collect();
    assert_eq!(names.len(), options.len());
    let letters: Vec<_> = options
        .iter()
        .filter(|option| option.long != "cluster")
        .filter_map(|option| option.short)
        .collect();
    assert_eq!(letters.iter().collect::<BTreeSet<_>>().len(), letters.len());
}

#[test]
fn the_command_line_beats_variables_which_beat_directives() {
    let variables =
        [("SBATCH_JOB_NAME", "variable"), ("SBATCH_TIMELIMIT", "2"), ("SBATCH_NO_REQUEUE", "0")];
    let spec = spec("#SBATCH -J directive -t 1 -p a,b", &variables, "-t0 -D ./sub/").unwrap();
    assert_eq!(
        (spec.name.as_str(), spec.time_limit_minutes, spec.requeue),
        ("variable", Some(u32::MAX), None)
    );
    assert_eq!(spec.partitions, ["a", "b"]);
    assert_eq!(spec.work_dir, "/home/ada/sub");
}

#[test]
fn lists_for_the_controller_go_as_typed() {
    let variables = [("SBATCH_ARRAY_INX", "1-9:2%3"), ("SBATCH_SIGNAL", "B:USR1@90")];
    let spec = spec("#SBATCH -C a|b", &variables, "-d after:1+5?singleton --priority=0").unwrap();
    assert_eq!((&*spec.array, &*spec.dependency), ("1-9:2%3", "after:1+5?singleton"));
    assert_eq!((spec.hold, spec.priority, spec.warning.unwrap().lead_s), (true, None, 90));
    assert_eq!(spec.resources.unwrap().constraint, "a|b");
}

#[test]
fn gres_replaces_only_what_gres_asked_for() {
    let counts = |line| {
        let asked = resources(line);
        (asked.gpus.map(|gpus| gpus.count), Vec::from_iter(asked.counted.iter().map(|it| it.count)))
    };
    assert_eq!(counts("--gres=fpga:3,gpu:2"), (Some(2), vec![3]));
    assert_eq!(counts("--gpus-per-node=2 --gres=fpga"), (Some(2), vec![1]));
    assert_eq!(counts("--gres=fpga,gpu --gres=none"), (None, vec![]));
}

#[test]
fn only_the_header_counts() {
    let header = "  # remark\n\n#SBATCH -J \"two words\" --comment='#1' # it’s\n #SBATCH -t 1\n##SBATCH -t 2\ntrue\n#SBATCH -t 3";
    let spec = spec(header, &[], "").unwrap();
    assert_eq!(
        (spec.name.as_str(), spec.comment.as_str(), spec.time_limit_minutes),
        ("two words", "#1", None)
    );
}

#[test]
fn bad_requests_name_their_cause() {
    let cases = [
        ("#SBATCH -J a\n#SBATCH --time=soon", "", 255, "see job.sh: line 3"),
        ("#SBATCH -J a stray", "", 255, "Invalid directive found in batch script: stray"),
        ("#SBATCH -J \"a", "", 1, "job.sh: line 2: Unmatched `\"`"),
        ("#SBATCH –-mem=4G", "", 1, "line 2: '–' (U+2013) is a typographic dash"),
        ("#SBATCH\u{a0}-t 1", "", 1, "U+00A0"),
        ("#SBATCH -J “a b”", "", 1, "line 2: '“' (U+201C) is a typographic quote"),
        ("#SBATCH -J a\n \u{a0}#SBATCH -t 1", "", 1, "line 3: '\u{a0}' (U+00A0)"),
        ("", "–-mem=4G", 255, "'–' (U+2013) is a typographic dash"),
        ("", "-—mem=4G", 255, "'—' (U+2014) is a typographic dash"),
        ("", "--tmp=0,5T", 255, "write --tmp=524288M"),
        ("#SBATCH --bb=x", "", 1, "job.sh: line 2: --bb is not supported yet"),
        ("#SBATCH --mem=1G", "--mem-per-cpu=1", 1, "mutually exclusive"),
        ("", "--mem-per-cpu=1.5G", 255, "write --mem-per-cpu=1536M"),
        ("", "-N2-1", 255, "Maximum node count 1 is less than minimum node count 2"),
        ("", "-n0", 1, "Invalid numeric value \"0\" for --ntasks."),
        ("", "--gres=fpga:a:b", 1, "Invalid generic resource (gres) specification"),
        ("", "--signal=USR1@x", 255, "Invalid --signal specification"),
        ("", "--kill-on-invalid-dep=x", 255, "Invalid --kill-on-invalid-dep specification"),
        ("", "--priority=x", 255, "Invalid --priority specification"),
        ("", "-L a:x", 1, "Invalid license specification"),
        ("", "--mem-per-gpu=1G", 1, "needs a request for GPUs"),
        ("", "-G2 --gres=gpu:1 -N3", 1, "need 2 nodes"),
        ("", "-n1 --gres=gpu:2 --gpus-per-task=1", 1, "needs 2 tasks on a node"),
        ("", "-F /dev/zero", 255, "larger than 1 MiB"),
        ("", "--acctg-freq=task=x", 255, "Invalid --acctg-freq specification: task=x"),
        ("", "--acctg-freq=task=1,bad=1", 255, "Invalid --acctg-freq specification: bad=1"),
        ("", "--oom-kill-step=2", 255, "Invalid --oom-kill-step specification"),
        ("", "-b now+2hours --deadline=now+1hour", 1, "Incompatible begin and deadline"),
        ("", "-Qv", 1, "don't specify both"),
    ];
    for (header, line, status, cause) in cases {
        let exit = spec(header, &[], line).unwrap_err();
        assert!(exit.status == status && exit.text(NAME, true).contains(cause), "{exit:?}");
    }
}

#[test]
fn scripts_that_could_not_run_are_refused() {
    let refusal = |text: &mut dyn std::io::Read| {
        BatchScript::read(ScriptOrigin::Stdin, text).unwrap_err().text(NAME, false)
    };
    assert!(refusal(&mut "\u{feff}#!/bin/sh\n".as_bytes()).contains("byte-order mark"));
    assert!(refusal(&mut &b"#!/bin/sh\rtrue\r"[..]).contains("line breaks"));
    assert!(refusal(&mut std::io::repeat(b'#')).contains("larger than 4 MiB"));
    assert!(BatchScript::read(ScriptOrigin::Stdin, &b"#!/bin/sh\necho \xff"[..]).is_ok());
}

#[test]
fn shapes() {
    let nodes = |line| (resources(line).min_nodes, resources(line).max_nodes);
    assert_eq!(
        ["-N2", "-N3 -n2", "-N1-4 -n2", "-n2"].map(nodes),
        [(Some(2), Some(2)), (Some(2), Some(2)), (Some(1), Some(2)), (None, None)]
    );
    let gpus = resources("-G 2080ti:2").gpus.unwrap();
    assert_eq!((gpus.per(), gpus.count, gpus.model.as_str()), (gpu_request::Per::Job, 2, "2080ti"));
    assert_eq!(resources("--gres=gpu:2 --gres=none").gpus, None);
    let overridden = spec("", &[("SBATCH_MEM_PER_NODE", "1G")], "--mem-per-cpu=5").unwrap();
    assert_eq!(
        overridden.resources.unwrap().memory.map(|m| (m.per(), m.mib)),
        Some((memory::Per::Cpu, 5))
    );
}

#[test]
fn sampling_and_the_oom_rule_reach_the_specification() {
    let interval = |variable, line| {
        spec("", &[("SBATCH_ACCTG_FREQ", variable)], line).unwrap().sample_interval_s
    };
    assert_eq!(interval("7", ""), 7);
    assert_eq!(interval("7", "--acctg-freq=energy=4,Task=2"), 2);
    assert_eq!(interval("", "--acctg-freq=energy=4"), 0);
    let kills = |line| spec("", &[], line).unwrap().oom_kills_step;
    assert_eq!(
        ["", "--oom-kill-step", "--oom-kill-step=0"].map(kills),
        [None, Some(true), Some(false)]
    );
}

#[test]
fn the_options_that_outlive_a_node_are_read_as_in_slurm() {
    let no_kill =
        |variables: &[(&str, &str)], line| spec("", variables, line).ok().map(|spec| spec.no_kill);
    let lines = ["-k -N2", "--no-kill=set", "-k -koff", "--no-kill=No", "--no-kill=0"];
    assert_eq!(
        lines.map(|line| no_kill(&[], line)),
        [Some(true), Some(true), Some(false), Some(false), None]
    );
    assert_eq!(no_kill(&[("SBATCH_NO_KILL", "")], ""), Some(true));
    assert_eq!(no_kill(&[("SBATCH_NO_KILL", "")], "--no-kill=off"), Some(false));
    assert_eq!(no_kill(&[("SLURM_NO_KILL", "")], ""), Some(false));

    let requeue = |variables: &[(&str, &str)], line| {
        spec("", variables, line).ok().map(|it| (it.requeue, it.expedite))
    };
    assert_eq!(requeue(&[], "--requeue job.sh"), Some((Some(true), false)));
    assert_eq!(requeue(&[], "--requeue=expedite"), Some((Some(true), true)));
    assert_eq!(requeue(&[], "--requeue=expedited --requeue"), Some((Some(true), false)));
    assert_eq!(requeue(&[], "--requeue=expedite --no-requeue"), Some((Some(false), false)));
    assert_eq!(requeue(&[], "--requeue=soon"), None);
    assert_eq!(requeue(&[("SBATCH_REQUEUE", "1")], ""), Some((Some(true), false)));
    assert_eq!(requeue(&[("SBATCH_REQUEUE", "0")], ""), Some((None, false)));
    assert_eq!(requeue(&[("SBATCH_REQUEUE", "expedite")], ""), Some((Some(true), true)));
}

#[test]
fn later_components_keep_what_concerns_the_whole_job() {
    let header = "#SBATCH -n1 -c2 -p a -t9 --mem=5\n#SBATCH hetjob\n#SBATCH -n2";
    let SbatchSettings { earlier_components, job, .. } =
        settings(header, &[], "-A x : -c3 : --mem-per-cpu=7 job.sh a : b").unwrap();
    let shapes = earlier_components.into_iter().chain([job]).map(|job| {
        let spec = job.finish("job.sh", Path::new("/"), drop).unwrap();
        assert_eq!((&*spec.account, spec.time_limit_minutes), ("x", Some(9)));
        let asked = spec.resources.unwrap();
        (spec.partitions.len(), asked.tasks(), asked.cpus_per_task(), asked.memory.unwrap().mib)
    });
    assert_eq!(Vec::from_iter(shapes), [(1, 1, 2, 5), (0, 2, 3, 5), (0, 0, 0, 7)]);
}

#[test]
fn export_chooses_the_variables() {
    let whole = environment("");
    assert_eq!(whole.variables[..2], [&b"A=\xff"[..], b"BASH_FUNC_module%%=() {\n:\n}"]);
    assert_eq!((whole.login, whole.umask, whole.limits.len()), (false, 0o27, 10));
    let some = environment("--export=A,B='x,y' --propagate=CORE");
    // SAFETY: `getpriority` takes no pointer, and cannot fail for the calling process.
    let priority = unsafe { libc::getpriority(libc::PRIO_PROCESS, 0) };
    let nice = format!("SLURM_PRIO_PROCESS={priority}");
    let expected = [
        &b"A=\xff"[..],
        b"B='x,y'",
        b"SLURM_CONF=c",
        b"SLURM_EXPORT_ENV=A,B='x,y'",
        b"SLURM_GET_USER_ENV=1",
        nice.as_bytes(),
        b"SLURM_UMASK=027",
    ];
    assert_eq!(some.variables, expected);
    assert_eq!((some.login, some.limits.len()), (true, 1));
    assert_eq!(environment("--export=ALL,A=1").variables[0], "A=1");
    for line in ["--export=NONE", "--export=ALL,A=1", "--get-user-env=L"] {
        assert!(environment(line).login, "{line}");
    }
    assert!(!environment("--export=NIL").login && !environment("--export=all").login);
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, "F=1\n2\0").unwrap();
    assert_eq!(
        environment(&format!("--export-file={}", file.path().display())).variables[..2],
        ["F=1\n2", "SLURM_CONF=c"]
    );
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn quoted_words_split_back(words in prop::collection::vec(prop::collection::vec(any::<u8>(), 0..8), 0..5)) {
        let quoted = words.iter().map(|word| {
            let escaped = word.iter().flat_map(|&byte| [b'\\', byte].into_iter().skip(usize::from(!b"\\\"".contains(&byte))));
            b" \"".iter().copied().chain(escaped).chain(*b"\"").collect::<Vec<_>>()
        });
        let line = quoted.collect::<Vec<_>>().concat();
        prop_assert_eq!(directives::split(&line), Ok(words.into_iter().map(OsString::from_vec).collect()));
    }

    #[test]
    fn no_header_panics(header in "(\n#SBATCH|( -[NnctGJHb]| --(mem|gres|nice|ma)=?)(gpu|[0-9]{1,12}|[kG:,.é–'\"#\\\\ -]){0,4}){0,6}") {
        if let Err(exit) = spec(&format!("#SBATCH{header}"), &[], "") {
            prop_assert!(exit.status != 0 && exit.text(NAME, false).starts_with("sbatch: "));
        }
    }

    #[test]
    fn no_options_panic(line in any_line(command())) {
        let parsed = parse(command(), &line);
        if let Err(exit) = parsed.and_then(|(settings, _)| settings.job.finish("job.sh", Path::new("/"), drop)) {
            prop_assert!(exit.status != 0);
        }
    }

    #[test]
    fn exported_assignments_arrive_as_written(
        values in prop::collection::btree_map("V[A-Z]", "([a-z=é]|'[a,\"]{0,3}'|\"[a,']{0,3}\"){0,4}", 1..5),
    ) {
        let entries: Vec<_> = values.iter().map(|(name, value)| format!("{name}={value}")).collect();
        let mut found = environment(&format!("--export={}", entries.join(","))).variables;
        found.retain(|entry| entry.starts_with(b"V"));
        prop_assert_eq!(found, entries);
    }
}
