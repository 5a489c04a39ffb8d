//! The parsers of what users and sites write. An input's first byte picks one.

use jiff::Timestamp;
use jiff::tz::TimeZone;
use muster::import::{KnownWorkDirs, SacctJobs, SacctRows, balances};
use muster_commands::sacctmgr::draft::AssociationsDraft;
use muster_commands::sbatch::{directives, script};
use muster_commands::{sacctmgr, sbatch};
use muster_proto::measure::{MessageType, command_heading};
use muster_proto::v1::Command;
use muster_slurm::associations::Associations;
use muster_slurm::config;
use muster_slurm::limits::HOSTLIST_BYTES;
use muster_slurm::pmi::{PmiMessage, PmiVersion};
use muster_slurm::syntax::{
    array, constraint, dependency, duration, filename, gres, hostlist, mail, moment, multi_prog,
    rlimit, signal, size, weights,
};
use muster_slurm::units::JobId;

/// A parser, and an input that it accepts.
type Parser = (fn(&[u8], &str), &'static str);

const PARSERS: &[Parser] = &[
    (|_, text| indexes(text), "1-9:2,20%4"),
    (|_, text| drop(array::parse_id(text)), "12_[1-3,7]"),
    (|_, text| drop(constraint::parse(text)), "[a*2&(b|c)*1]"),
    (|_, text| conditions(text), "afterok:12:13_2:12,after:4+5,singleton"),
    (|_, text| _ = (duration::parse_limit(text), duration::parse_seconds(text)), "1-02:03:04"),
    (|bytes, _| file_name(bytes), "%x-%8j.%A_%a\\%"),
    (
        |_, text| drop((gres::parse(text), gres::parse_gpus(text), gres::parse_licenses(text))),
        "gpu:a100:2,x:1K",
    ),
    (|_, text| hosts(text), "r[1-2]n[08-11,3],login"),
    (|_, text| drop((mail::parse(text), rlimit::parse(text))), "BEGIN,TIME_LIMIT_90"),
    (|_, text| time(text), "2026-01-31T12:00:00"),
    (|_, text| time(text), "now+5days"),
    (|bytes, _| programs(bytes), "0,2-3 a 'b c' %t %o\n* z\n"),
    (|_, text| _ = (signal::parse(text), signal::parse_warning(text)), "B:USR1@90"),
    (|_, text| _ = size::parse(text), "15G"),
    (|_, text| drop(weights::parse(text)), "CPU=1.0,Mem=0.25G,GRES/gpu=2"),
    (|bytes, _| configuration(bytes), CONFIGURATION),
    (
        |bytes, _| batch_script(bytes),
        "#!/bin/sh\n#SBATCH -N1-2 --mem=1G -t 5:00 --gres=gpu:1\n#SBATCH -J 'a b' -a 1-3\n",
    ),
    (
        |_, text| accounts(text),
        "Cluster - 'c'\nParent - 'root'\nAccount - 'a':Fairshare=2\nParent - 'a'\nUser - 'u':MaxTRESPerJob=cpu=2\n",
    ),
    (|bytes, _| history(bytes), HISTORY),
    (
        |bytes, _| drop(balances::read(bytes, 0)),
        "1767225660\nAccount|User|Partition|RawUsage|GrpTRESRaw\na|u||5|cpu=1\n",
    ),
    (
        |bytes, _| _ = [PmiVersion::One, PmiVersion::Two].map(|it| PmiMessage::decode(bytes, it)),
        "14    cmd=kvs-fence;",
    ),
    (|bytes, _| command(bytes), "\x0a\x01a\x1a\x04\x0a\x02\x08\x01"),
];

/// The parts between form feeds are `slurm.conf`, `gres.conf` and any other file.
const CONFIGURATION: &str = "ClusterName=c GresTypes=gpu PriorityDecayHalfLife=7-0\nInclude more\n\
    NodeName=n[1-2] Sockets=2 CoresPerSocket=2 Gres=gpu:a:2 Features=f\nNodeSet=s Feature=f\n\
    PartitionName=p Nodes=s Default=YES TRESBillingWeights=\"CPU=1\"\n\x0c\
    NodeName=n[1-2] Name=gpu Type=a File=/dev/nvidia[0-1] Cores=0-1\n\x0c#\n";
const HISTORY: &str = "JobID|JobIDRaw|UID|JobName|State|Start|End|AllocTRES|NodeList|MaxRSS\n\
    7_3|7|5|a|CANCELLED by 5|2026-01-01T01:00:00|1767229660|cpu=3,mem=1.50G|n[1-2]|\n\
    7_3.0|7.0||b|COMPLETED|2026-01-01T01:00:00|1767229660|cpu=1|n1|12K\n";

pub fn run(input: &[u8]) {
    if let Some((choice, bytes)) = input.split_first() {
        PARSERS[usize::from(*choice) % PARSERS.len()].0(bytes, &String::from_utf8_lossy(bytes));
    }
}

pub fn seeds() -> Vec<Vec<u8>> {
    (0..).zip(PARSERS).map(|(choice, (_, seed))| [&[choice], seed.as_bytes()].concat()).collect()
}

fn indexes(text: &str) {
    if let Ok((tasks, throttle)) = array::parse(text) {
        assert_eq!(array::parse(&array::normal_form(&tasks, throttle)), Ok((tasks, throttle)));
    }
}

fn conditions(text: &str) {
    if let Some(normal) = dependency::normal_form(text) {
        let [typed, kept] = [text, &normal].map(|text| dependency::parse(text).unwrap());
        assert!(typed.conditions.iter().all(|condition| kept.conditions.contains(condition)));
        assert!(kept.any == typed.any || kept.conditions.len() == 1);
    }
}

fn file_name(pattern: &[u8]) {
    let fields = filename::PatternValues {
        job: JobId(7),
        task: Some((JobId(5), 2)),
        name: "x",
        user: "u",
        node: "n1",
    };
    filename::expand(pattern, &fields);
}

fn hosts(text: &str) {
    if let Ok(hosts) = hostlist::expand(text) {
        let folded = hostlist::fold(&hosts);
        assert!(folded.len() > HOSTLIST_BYTES || hostlist::expand(&folded) == Ok(hosts));
    }
}

fn time(text: &str) {
    let now = Timestamp::constant(1_800_000_000, 0).to_zoned_datetime(TimeZone::UTC);
    if let Ok(time) = moment::parse(text, &now, moment::Direction::Past) {
        moment::format(time, &TimeZone::UTC);
    }
}

fn programs(bytes: &[u8]) {
    if let Ok(programs) = multi_prog::MultiProgFile::parse(bytes) {
        drop((programs.check(programs.tasks()), programs.command(3)));
    }
}

fn configuration(bytes: &[u8]) {
    let files = Vec::from_iter(bytes.split(|byte| *byte == b'\x0c'));
    let _ = config::parse("slurm.conf".as_ref(), &mut |path| {
        let place = ["slurm.conf", "gres.conf"].iter().position(|name| path.ends_with(name));
        files
            .get(place.unwrap_or(2))
            .map(|file| file.to_vec())
            .ok_or(std::io::ErrorKind::NotFound.into())
    });
}

fn batch_script(bytes: &[u8]) {
    let script = script::BatchScript::read(script::ScriptOrigin::Stdin, bytes);
    if let Ok(header) = script.and_then(|script| directives::read(&script)) {
        let _ = header.apply(&sbatch::command(), &mut Default::default(), 0);
    }
}

fn accounts(text: &str) {
    let before = Associations::default();
    let _ =
        sacctmgr::load::plan(&mut AssociationsDraft::new("c", &before), text, &Default::default());
}

fn history(bytes: &[u8]) {
    let Ok(directories) = KnownWorkDirs::of(|| Ok(bytes)) else { return };
    if let Ok(mut jobs) =
        SacctRows::new(bytes, TimeZone::UTC, &directories).and_then(SacctJobs::new)
    {
        while let Ok(Some(_)) = jobs.read_next() {}
    }
}

fn command(bytes: &[u8]) {
    command_heading(bytes);
    let measured = MessageType::of_command().decoded_bytes(bytes, usize::MAX);
    if let Ok(command) = <Command as prost::Message>::decode(bytes) {
        assert!(measured >= Some(prost::Message::encoded_len(&command) / 10));
    }
}
