//! Builds the order that starts a node's part of a job or a step. Its size grows with that part,
//! not with the whole job.

use muster_proto::v1::job_spec::Kind as JobKind;
use muster_proto::v1::order::Kind;
use muster_proto::v1::topology::Kind as TopologyKind;
use muster_proto::v1::{
    Allocation, ArrayTask, ComponentOutline, JobSpec, Launch, Outline, Site, StepView,
};
use muster_slurm::cost::{Work, charge};
use muster_slurm::lists;
use muster_slurm::outline::{outline_job, outline_step};
use muster_slurm::shape::has_script;
use muster_slurm::units::{JobId, Unit};

use super::order::NodeOrder;
use crate::facts::{Job, LiveUnit, PayloadNames};
use crate::index::{CoreRules, LruCache};
use crate::state::State;

/// The first format whose agents read an outline.
const FIRST_FORMAT: u32 = 2;
/// The kernel runs no program with a variable of 128 KiB, name included.
const VARIABLE_BYTES: usize = 127 << 10;
/// How many units' shared data is cached, so that the nodes of a few wide jobs can reconnect in any
/// order after a failover.
const REMEMBERED: usize = 16;

/// What the launches of one unit share.
struct SharedLaunch {
    unit: Unit,
    revision: u64,
    spec: JobSpec,
    job: Outline,
    step: Option<Outline>,
}

/// Builds launch orders, and caches the shared data of the last few units.
#[derive(Default)]
pub(super) struct LaunchBuilder(LruCache<SharedLaunch, REMEMBERED>);

impl LaunchBuilder {
    pub fn launch(&mut self, state: &State, live: LiveUnit, node: &str) -> NodeOrder {
        charge(Work::Job, 1);
        let config = state.config();
        let payload = payload(live, node);
        let is_batch = live.job.spec.kind() == JobKind::Batch;
        let mut launch = Launch {
            unit: Some(live.unit.into()),
            owner: Some((*live.job.owner).clone()),
            cluster_name: config.cluster_name.clone(),
            kill_wait_s: config.kill_wait_s,
            unkillable_timeout_s: config.unkillable_timeout_s,
            site: Some(site_in(state, node, &live.run.allocation.partition)),
            inactive_limit_s: if is_batch { 0 } else { config.inactive_limit_s },
            over_time_minutes: match live.step {
                Some(_) => 0,
                None => crate::policy::overrun::over_time(state, &live.run.allocation.partition).0,
            },
            task: task(state, live.job),
            start_ms: Some(live.run.started.0),
            end_ms: live
                .job
                .expiry(live.run.suspension.changed.unwrap_or(live.run.started))
                .map(|it| it.0),
            ..Launch::default()
        };
        let software = state.node(node).and_then(|known| known.software.as_ref());
        if software.is_some_and(|software| software.format >= FIRST_FORMAT) {
            self.describe_share(&mut launch, live, node);
        } else {
            launch.spec = Some(self.common(live).spec.clone());
            launch.allocation = Some((*live.run.allocation).clone());
            launch.step = live.step.zip(live.unit.step).map(|(step, id)| step.view(id));
        }
        if let Some(step) = live.step {
            let of_job =
                live.job.spec.resources.as_ref().map(|asked| CoreRules::new(config, asked));
            let of_job = of_job.unwrap_or_default();
            let cores = step.spec.resources.as_ref().map_or(of_job, |asked| of_job.of_step(asked));
            launch.threads_per_core = cores.threads_per_core.unwrap_or(0);
            launch.tasks_per_core = cores.tasks_per_core.unwrap_or(0);
        } else if payload.is_some() {
            launch.components = live.job.component_ids().map(|id| component(state, id)).collect();
        }
        // Tasks inherit a long SLURM_JOB_DEPENDENCY from the script.
        let dependency = &live.job.spec.dependency;
        if payload.is_some() && live.step.is_none() && dependency.len() <= VARIABLE_BYTES {
            launch.spec.get_or_insert_default().dependency.clone_from(dependency);
        }
        NodeOrder { order: Kind::Launch(Box::new(launch)), payload }
    }

    fn describe_share(&mut self, launch: &mut Launch, live: LiveUnit, node: &str) {
        let common = self.common(live);
        let at = |outline: &Outline, place: usize| Outline {
            node_index: place as u32,
            ..outline.clone()
        };
        let Allocation { partition, shares, .. } = &*live.run.allocation;
        let place = live.run.place_of(node).unwrap_or(0);
        launch.spec = Some(common.spec.clone());
        launch.job_outline = Some(at(&common.job, place));
        launch.allocation = Some(Allocation {
            partition: partition.clone(),
            shares: vec![shares[place].clone()],
            charge: None,
        });
        if let Some((step, id)) = live.step.zip(live.unit.step) {
            let place = step.place_of(node).unwrap_or(0);
            let spec = Some(step.spec.clone());
            let shares = vec![step.shares[place].clone()];
            launch.step_outline = common.step.as_ref().map(|outline| at(outline, place));
            launch.step = Some(StepView { id: id.0, spec, shares, ..StepView::default() });
        }
    }

    fn common(&mut self, live: LiveUnit) -> &SharedLaunch {
        let revision = live.job.own_revision;
        self.0.find_or_insert(
            |common| common.unit == live.unit && common.revision == revision,
            || {
                let mut spec = live.job.whole_spec();
                lists::leave_out(&mut spec);
                charge(Work::Name, live.run.allocation.shares.len() + live.node_count());
                let job = outline_job(&spec, &live.run.allocation.shares);
                let step = live.step.map(|step| outline_step(&step.shares));
                SharedLaunch { unit: live.unit, revision, spec, job, step }
            },
        )
    }
}

/// What the unit runs on this node, if it runs anything.
pub(super) fn payload(live: LiveUnit, node: &str) -> Option<PayloadNames> {
    let runs_script = has_script(&live.job.spec) && live.run.host() == node;
    live.step.map(|step| step.payload).or(runs_script.then_some(live.job.payload))
}

/// A component that has ended has only its id.
fn component(state: &State, id: JobId) -> ComponentOutline {
    let described = state.job(id).and_then(|job| {
        let Allocation { partition, shares, .. } = &*job.running()?.allocation;
        let mut spec = job.whole_spec();
        lists::leave_out(&mut spec);
        let outline = Some(outline_job(&spec, shares));
        Some(ComponentOutline {
            job: id.0,
            spec: Some(spec),
            partition: partition.clone(),
            outline,
        })
    });
    described.unwrap_or(ComponentOutline { job: id.0, ..ComponentOutline::default() })
}

pub fn site(state: &State, node: &str) -> Site {
    let config = state.config();
    let layout = state.layout();
    let position = layout.find_node(node);
    Site {
        // A host that is not a node runs no hooks.
        hooks: config.hooks.clone().filter(|_| position.is_some()),
        node: position.map(|node| layout.node(node).clone()),
        config_overrides: config.config_overrides,
        enforcement: config.enforcement,
        sample_interval_s: config.sample_interval_s,
        binding: config.binding,
        pmix_library: config.pmix_library.clone(),
        containers: config.containers.clone(),
        network_path: position.map(|node| layout.network().path(node.0)).unwrap_or_default(),
        uses_pam: config.uses_pam,
        private_dirs: muster_slurm::private_dirs::of_node(config, node),
        x11_uses_home: config.x11_uses_home,
        skips_hydra: config.step_defaults.as_ref().is_some_and(|steps| steps.skips_hydra),
        has_blocks: layout.network().kind == TopologyKind::Block,
    }
}

/// The site for a job in a partition. The node's `CpuBind` goes before the partition's.
fn site_in(state: &State, node: &str, partition: &str) -> Site {
    let mut site = site(state, node);
    let of_partition = || state.layout().find_partition(partition)?.config.cpu_bind;
    if let Some(kind) = site.node.as_ref().and_then(|node| node.cpu_bind).or_else(of_partition) {
        site.binding.get_or_insert_default().kind = Some(kind);
    }
    site
}

fn task(state: &State, job: &Job) -> Option<ArrayTask> {
    let part = job.part.as_ref()?;
    let array = state.array(job.submitted_id())?;
    Some(ArrayTask {
        array: part.array.0,
        index: part.tasks.first()?,
        count: array.tasks.len(),
        min: array.tasks.first()?,
        max: array.tasks.last()?,
        step: array.step,
    })
}
