//! What an ended step keeps of its tasks' options: enough for `muster logs` to find its files.

use bytes::Bytes;
use muster_proto::v1::{Route, SrunFiles, StepSpec, TaskOptions, World, route};
use prost::Message;

/// A job may have tens of thousands of ended steps, so longer paths are not kept.
const KEPT_BYTES: usize = 1024;

/// Most steps write to their `srun`, and keep nothing. Bytes are copied, since a slice would keep its
/// whole entry of the log in memory.
pub(super) fn keep_only_files(spec: &mut StepSpec) {
    let world = spec.world.take();
    let Some(options) = spec.tasks.take().filter(|options| !options.terminal) else { return };
    let copy = |bytes: &Bytes| Bytes::copy_from_slice(bytes);
    let file = |route: Option<Route>| match route?.kind? {
        route::Kind::File(pattern) => Some(Route { kind: Some(route::Kind::File(copy(&pattern))) }),
        route::Kind::Rank(_) => None,
    };
    let (stdout, stderr) = (file(options.stdout), file(options.stderr));
    let srun_files = options.srun_files.map(|files| {
        let [folder, stdout, stderr] = [&files.folder, &files.stdout, &files.stderr].map(copy);
        Box::new(SrunFiles { folder, stdout, stderr })
    });
    let has_files = stdout.is_some() || stderr.is_some() || srun_files.is_some();
    let work_dir = copy(&options.work_dir);
    let kept = TaskOptions { work_dir, stdout, stderr, srun_files, ..TaskOptions::default() };
    if has_files && kept.encoded_len() <= KEPT_BYTES {
        spec.tasks = Some(kept);
        spec.world = world.map(|World { tasks, first_node, .. }| World {
            tasks,
            first_node,
            ..<_>::default()
        });
    }
}
