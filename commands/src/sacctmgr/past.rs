//! `sacctmgr show event` and `show reservation`, and what the reports from the log share.

use std::collections::BTreeMap;

use muster_client::console::Exit;
use muster_proto::v1::event::Kind;
use muster_proto::v1::query::Subject;
use muster_proto::v1::{
    ClusterQuery, EventsQuery, NodeChanged, Outage, ReservationUse, UsageQuery,
};
use muster_slurm::syntax::moment::Direction;
use muster_slurm::syntax::{hostlist, moment};
use muster_slurm::units::Time;
use muster_slurm::usage::{CPU, GPU};

use super::select::NameFilter;
use super::words::{RequestWord, complaint, matches_keyword};
use super::{NAME, SacctmgrShell};
use crate::accounting::columns::AccountingColumns;
use crate::host::users;
use crate::table::{BLANK, CellValue, MemoryUnits};
use crate::views::job::seconds_between;
use crate::views::node::DisplayedNode;
use crate::{output, queries};

/// A field's names, heading, width and getter.
pub type PastField<R> = (&'static str, &'static str, i32, fn(&R) -> CellValue<'_>);

/// The conditions and the format of a report.
pub struct PastRequest {
    pub since: Option<Time>,
    pub until: Option<Time>,
    pub cluster: String,
    format: String,
}

impl PastRequest {
    /// `take` handles the report's own conditions, and says whether the word was one.
    pub fn parse(
        shell: &mut SacctmgrShell,
        words: &[RequestWord],
        usual_format: &str,
        mut take: impl FnMut(&RequestWord) -> bool,
    ) -> Result<Self, Exit> {
        if shell.json {
            return Err(Exit::error(
                "this report has no JSON form; `muster log show --json` gives its events",
            ));
        }
        let cluster = shell.load(queries::name_query())?.cluster_name;
        let mut request = Self { since: None, until: None, cluster, format: usual_format.into() };
        let now = muster_client::now().to_zoned_datetime(output::style(NAME).zone);
        let time = |word: &RequestWord| {
            let time = moment::parse(word.value, &now, Direction::Past);
            time.map(Some).map_err(|expected| {
                complaint(format_args!("Invalid time {word}")).and_advice(expected)
            })
        };
        for word in words {
            match word {
                _ if take(word) || word.is("All_C[lusters] WithA[ssociations]") => {}
                _ if word.is("All_T[ime]") => request.since = Some(Time(0)),
                _ if word.has("S[tart]") => request.since = time(word)?,
                _ if word.has("E[nd]") => request.until = time(word)?,
                _ if word.has("F[ormat]") => request.format = word.value.into(),
                _ if word.has("C[lusters]") => {
                    queries::check_clusters(&word.list(), &request.cluster)?
                }
                _ => return Err(complaint(format_args!("Unknown condition: {word}"))),
            }
        }
        Ok(request)
    }

    /// As in Slurm, events and reservations are shown from the start of yesterday.
    fn since_or_yesterday(&self) -> Time {
        let now = muster_client::now().to_zoned_datetime(output::style(NAME).zone);
        let yesterday = now.yesterday().and_then(|day| day.start_of_day());
        self.since.unwrap_or(Time(yesterday.map_or(0, |day| day.timestamp().as_millisecond())))
    }

    pub fn print<R>(
        &self,
        shell: &SacctmgrShell,
        fields: &[PastField<R>],
        rows: &[R],
    ) -> Result<(), Exit> {
        let columns =
            AccountingColumns::choose(
                &self.format,
                shell.column_options.mode,
                |name| match fields.iter().find(|field| matches_keyword(name, field.0)) {
                    Some(&(_, heading, width, get)) => Ok((Some(get), heading.into(), width)),
                    None if matches_keyword(name, "Cl[uster]") => Ok((None, "Cluster".into(), 10)),
                    None => Err(Exit::silent(1).and_bare(format_args!("Unknown field '{name}'"))),
                },
            )?;
        output::print(&output::style(NAME), muster_client::now().as_millisecond(), |page| {
            if !shell.column_options.no_header {
                columns.headings(page)?;
            }
            rows.iter().try_for_each(|row| {
                columns.row(page, |get| get.map_or((&self.cluster).into(), |get| get(row)))
            })
        })
    }
}

/// A time in which a node was out of service, with one state and one reason.
struct NodeEvent {
    node: String,
    outage: Outage,
    start_ms: i64,
    end_ms: Option<i64>,
    tres: String,
}

impl NodeEvent {
    /// The state's name, and Slurm's number for it.
    fn state(&self) -> (&'static str, u32) {
        match self.outage {
            Outage { future: true, .. } => ("FUTURE", 6),
            Outage { failing: true, .. } => ("FAIL", 8194),
            Outage { drained: true, .. } => ("DRAIN", 514),
            Outage { silent: true, .. } => ("DOWN*", 2049),
            _ => ("DOWN", 1),
        }
    }

    /// What Muster does by itself counts as root's, as what `slurmctld` does counts as its user's.
    fn user(&self) -> &str {
        if self.outage.by.is_empty() { "root" } else { &self.outage.by }
    }
}

const EVENT_FIELDS: &[PastField<NodeEvent>] = &[
    ("ClusterN[odes]", "Cluster Nodes", 20, |_| BLANK),
    ("D[uration]", "Duration", 13, |it| {
        let end = it.end_ms.unwrap_or(muster_client::now().as_millisecond());
        CellValue::Padded(seconds_between(it.start_ms, end))
    }),
    ("En[d] TimeE[nd]", "TimeEnd", 19, |it| it.end_ms.map_or("Unknown".into(), CellValue::time)),
    ("Ev[ent]", "Event", 7, |_| "Node".into()),
    ("EventR[aw]", "EventRaw", 8, |_| 2_u32.into()),
    ("N[odeName]", "NodeName", -15, |it| (&it.node).into()),
    ("R[eason]", "Reason", 30, |it| (&it.outage.reason).into()),
    ("Star[t] TimeS[tart]", "TimeStart", 19, |it| CellValue::time(it.start_ms)),
    ("Stat[e]", "State", 6, |it| it.state().0.into()),
    ("StateR[aw]", "StateRaw", 8, |it| it.state().1.into()),
    ("TR[ES]", "TRES", 20, |it| (&it.tres).into()),
    ("U[ser]", "User", 10, |it| users::with_id(it.user()).into()),
];

pub fn events(shell: &mut SacctmgrShell, words: &[RequestWord]) -> Result<(), Exit> {
    let mut nodes = String::new();
    let [mut reasons, mut states, mut people, mut kinds] = <[NameFilter; 4]>::default();
    let mut only_open = false;
    let request = PastRequest::parse(
        shell,
        words,
        "Cluster,NodeName,TimeStart,TimeEnd,State,Reason,User",
        |word| {
            match word {
                _ if word.has("N[odes]") => nodes = word.value.into(),
                _ if word.has("R[eason]") => reasons.add(vec![word.value.into()]),
                _ if word.has("Stat[es]") => states.add(word.lower_list()),
                _ if word.has("U[ser]") => people.add(word.list()),
                _ if word.has("Ev[ent]") => kinds.add(word.lower_list()),
                _ if word.has("Co[ndFlags]") && matches_keyword(word.value, "O[pen]") => {
                    only_open = true
                }
                _ => return false,
            }
            true
        },
    )?;
    hostlist::expand(&nodes).map_err(|error| complaint(format_args!("Invalid Nodes: {error}")))?;
    let answer = shell.load(Subject::Cluster(ClusterQuery::default()))?;
    let sizes = BTreeMap::from_iter(
        DisplayedNode::all(&answer)
            .iter()
            .map(|it| (it.config.name.clone(), it.configured().sorted(MemoryUnits::Fitting))),
    );
    // An outage within the period may have begun at any time before it, so the whole log is searched.
    let query = EventsQuery { nodes, kinds: vec!["node_changed".into()], ..EventsQuery::default() };
    let mut all = Vec::<NodeEvent>::new();
    let mut open = BTreeMap::<String, usize>::new();
    queries::read_events(shell.client()?, NAME, query, |logged| {
        let Some(Kind::NodeChanged(NodeChanged { node, outage })) =
            logged.event.and_then(|it| it.kind)
        else {
            return;
        };
        if let Some(index) = open.remove(&node) {
            all[index].end_ms = Some(logged.time_ms);
        }
        if let Some(outage) = outage {
            open.insert(node.clone(), all.len());
            let tres = sizes.get(&node).cloned().unwrap_or_default();
            all.push(NodeEvent { node, outage, start_ms: logged.time_ms, end_ms: None, tres });
        }
    })?;
    let since = request.since_or_yesterday();
    all.retain(|it| {
        it.end_ms.is_none_or(|end| !only_open && Time(end) >= since)
            && request.until.is_none_or(|until| Time(it.start_ms) < until)
            && reasons.admits(&it.outage.reason)
            && states.admits(&it.state().0.trim_end_matches('*').to_lowercase())
            && people.admits(it.user())
            && kinds.admits("node")
    });
    request.print(shell, EVENT_FIELDS, &all)
}

const RESERVATION_FIELDS: &[PastField<ReservationUse>] = &[
    ("N[ame]", "Name", 15, |it| (&it.name).into()),
    ("TR[ES]", "TRES", 30, |it| {
        let held = it.size.iter().filter(|(name, count)| {
            **count > 0 && ([CPU, GPU].contains(&&***name) || name.starts_with("license/"))
        });
        Vec::from_iter(held.map(|(name, count)| format!("{name}={count}"))).join(",").into()
    }),
    ("S[tart] TimeS[tart]", "TimeStart", 19, |it| CellValue::time(it.start_ms)),
    ("E[nd] TimeE[nd]", "TimeEnd", 19, |it| CellValue::time(it.end_ms)),
    ("U[nusedWall]", "UnusedWall", 10, |it| {
        let [size, reserved, allocated] =
            [&it.size, &it.reserved, &it.allocated].map(|it| it.get(CPU).copied().unwrap_or(0));
        format!("{:.6}", reserved.saturating_sub(allocated) as f64 / size.max(1) as f64).into()
    }),
];

pub fn reservations(shell: &mut SacctmgrShell, words: &[RequestWord]) -> Result<(), Exit> {
    let mut names = NameFilter::default();
    let request = PastRequest::parse(
        shell,
        words,
        "Cluster,Name,TRES,TimeStart,TimeEnd,UnusedWall",
        |word| word.has("N[ames]").then(|| names.add(word.list())).is_some(),
    )?;
    let (since_ms, until_ms) =
        (request.since_or_yesterday().0, request.until.map_or(i64::MAX, |until| until.0));
    let usage = shell
        .load(Subject::Usage(UsageQuery { since_ms, until_ms, ..UsageQuery::default() }))?
        .usage;
    let mut all = usage.unwrap_or_default().reservations;
    all.retain(|it| names.admits(&it.name));
    request.print(shell, RESERVATION_FIELDS, &all)
}
