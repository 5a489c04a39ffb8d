//! Makes a workload of a trace in the Standard Workload Format: one job a line, in 18 numbers, with -1
//! for what is not known. Each group becomes an account with one share, and each processor a task.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use muster_proto::v1;
use muster_proto::v1::edit::Kind as Edit;
use muster_proto::v1::event::Kind;
use muster_proto::v1::{
    Account, Association, Config, Edits, JobSpec, JobState, Memory, Person, Resources, User, memory,
};
use muster_slurm::associations::{Associations, ROOT};
use muster_slurm::units::{JobId, Time};

use super::metrics::JobTimeline;
use super::{RecordedRun, Workload, WorkloadInput};

const FIELDS: usize = 18;
/// Far above any count or time of a real trace, and low enough that nothing overflows.
const MOST: f64 = 4e9;
/// A trace's users are numbered from 1, and none of them is root.
const FIRST_UID: u32 = 100_000;
/// The statuses of lines for a part of a job. Another line sums those parts up.
const PARTIAL: std::ops::RangeInclusive<u64> = 2..=4;

/// Call [`add_line`](Self::add_line) for each line, then [`finish`](Self::finish) for the workload.
#[derive(Default)]
pub struct SwfTrace {
    pub workload: Workload,
    /// How many lines had no run time or no processors, such as those of jobs that were cancelled
    /// while pending.
    pub skipped: usize,
    /// `MaxProcs` from the header.
    processors: Option<u64>,
    /// Each pair of a user and a group that occurs.
    members: BTreeSet<(u64, u64)>,
}

impl SwfTrace {
    pub fn add_line(&mut self, line: &str) -> Result<(), String> {
        let (line, comment) = line.split_once(';').unwrap_or((line, ""));
        if let Some(count) = comment.trim().strip_prefix("MaxProcs:") {
            self.processors = count.trim().parse().ok();
        }
        let fields = line.split_whitespace().map(field).collect::<Result<Vec<_>, _>>()?;
        match <[_; FIELDS]>::try_from(fields) {
            Ok(fields) => self.add(fields),
            Err(fields) if fields.is_empty() => Ok(()),
            Err(fields) => Err(format!("it has {} fields, and not {FIELDS}", fields.len())),
        }
    }

    fn add(&mut self, fields: [Option<u64>; FIELDS]) -> Result<(), String> {
        let [_, submitted, waited, ran, given, _, _, asked, limit, kib, status, user, group, ..] =
            fields;
        let submitted = submitted.ok_or("its submit time is not known")?;
        let processors = given.filter(|count| *count > 0).or(asked).filter(|count| *count > 0);
        if status.is_some_and(|status| PARTIAL.contains(&status)) {
            return Ok(());
        }
        let (Some(ran), Some(processors)) = (ran, processors) else {
            self.skipped += 1;
            return Ok(());
        };
        let user = user.unwrap_or(0);
        let group = group.unwrap_or(0);
        self.members.insert((user, group));
        let memory = kib.filter(|kib| *kib > 0).map_or(1, |kib| kib.div_ceil(1024));
        let spec = JobSpec {
            account: account(group),
            time_limit_minutes: Some(limit.unwrap_or(0).max(ran).div_ceil(60).max(1) as u32),
            resources: Some(Resources {
                tasks: Some(processors as u32),
                memory: Some(Memory { mib: memory, per: memory::Per::Cpu.into() }),
                ..Resources::default()
            }),
            ..JobSpec::default()
        };
        let workload = &mut self.workload;
        let seconds = Duration::from_secs;
        let id = JobId(workload.submissions as u64);
        let time = Time(0) + seconds(submitted);
        let uid = FIRST_UID.saturating_add(user as u32);
        workload.submit(
            time,
            id,
            User { uid, gid: uid, name: person(user), ..User::default() },
            spec,
        );
        let start = time + seconds(waited.unwrap_or(0));
        let recorded_run = RecordedRun {
            span: start..start + seconds(ran),
            notice: None,
            state: JobState::Completed,
            requeue: false,
            losses: Vec::new(),
            expedites: false,
        };
        workload.recorded_runs.insert((id, 0), [recorded_run].into());
        if let Some(waited) = waited.map(seconds) {
            let runs = vec![(start, start + seconds(ran), [processors, 0])];
            workload.reach(runs[0].1);

            let timeline = JobTimeline {
                account: account(group),
                partition: String::new(),
                nodes: String::new(),
                waited,
                runs,
            };
            workload.happened.timelines.insert((id, 0), timeline);
        }
        Ok(())
    }

    /// The trace's machine is assumed to be as large as the cluster in `config`, unless the header
    /// gives its size.
    pub fn finish(mut self, config: &Config) -> Workload {
        self.workload.happened.resize(Time(0), config);
        self.workload.happened.sizes[0].1[0] =
            self.processors.unwrap_or(self.workload.happened.sizes[0].1[0]);
        let directory = WorkloadInput::Fact(Kind::DirectoryEdited(self.directory()).into());
        self.workload.inputs.insert(0, (Time(0), directory));
        self.workload.inputs.sort_by_key(|(time, _)| *time);
        self.workload
    }

    fn directory(&self) -> Edits {
        let share = |account, user: String| {
            let parent = if user.is_empty() { ROOT.into() } else { String::new() };
            Edit::Association(Association {
                account,
                user,
                parent,
                shares: Some(1),
                ..<_>::default()
            })
        };
        let groups = BTreeSet::from_iter(self.members.iter().map(|(_, group)| account(*group)));
        let accounts = groups.into_iter().flat_map(|name| {
            [
                Edit::Account(Account { name: name.clone(), ..<_>::default() }),
                share(name, String::new()),
            ]
        });
        let people =
            BTreeMap::from_iter(self.members.iter().copied()).into_iter().map(|(user, group)| {
                Edit::Person(Person {
                    name: person(user),
                    default_account: account(group),
                    ..Person::default()
                })
            });
        let members = self.members.iter().map(|&(user, group)| share(account(group), person(user)));
        let mut directory = Associations::default();
        let edits = accounts.chain(people).chain(members).map(|mut edit| {
            if let Edit::Association(association) = &mut edit {
                association.id = directory.id_for(association);
            }
            directory.edit(&edit);
            v1::Edit { kind: Some(edit) }
        });
        Edits { edits: edits.collect(), ..Edits::default() }
    }
}

/// Some traces have fractions, which are rounded.
fn field(text: &str) -> Result<Option<u64>, String> {
    match text.parse::<f64>() {
        Ok(..0.0) => Ok(None),
        Ok(number @ 0.0..=MOST) => Ok(Some(number.round() as u64)),
        _ => Err(format!("{text:.40} is not a number up to {MOST}")),
    }
}

fn account(group: u64) -> String {
    format!("group{group}")
}

fn person(user: u64) -> String {
    format!("user{user}")
}
