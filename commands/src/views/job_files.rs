//! The names of a batch job's input, output and error files.

use muster_slurm::syntax::filename;
use muster_slurm::units::JobId;

use super::job::DisplayedJob;

/// The task index that Slurm reports for a folded set of tasks.
const NO_TASK: u32 = u32::MAX - 1;

impl<'a> DisplayedJob<'a> {
    /// The patterns of the three files, as absolute paths. The last is empty if errors go with the
    /// output, and all are for a job with no script.
    pub fn file_patterns(&self) -> [Vec<u8>; 3] {
        if !self.is_batch() {
            return Default::default();
        }
        let spec = self.spec;
        let stdout =
            self.path(&spec.stdout).or_else(|| self.path(self.file_fields().default_output()));
        [
            self.path(&spec.stdin).unwrap_or_else(|| b"/dev/null".into()),
            stdout.unwrap_or_default(),
            self.path(&spec.stderr).unwrap_or_default(),
        ]
    }

    /// The three files that the job opens.
    pub fn expanded_files(&self) -> [Vec<u8>; 3] {
        let [stdin, stdout, stderr] = self.file_patterns().map(|pattern| self.expand(&pattern));
        let stderr = if stderr.is_empty() { stdout.clone() } else { stderr };
        [stdin, stdout, stderr]
    }

    /// One of [`Self::file_patterns`], filled in under `--expand-patterns`.
    pub(crate) fn shown_file(&self, index: usize) -> Vec<u8> {
        let pattern = std::mem::take(&mut self.file_patterns()[index]);
        if self.expands_patterns { self.expand(&pattern) } else { pattern }
    }

    /// Fills in a pattern. A `%` in the working directory before it is no part of it.
    pub(crate) fn expand(&self, pattern: &[u8]) -> Vec<u8> {
        let folder = self.path(b".").unwrap_or_default();
        let folder =
            folder.strip_suffix(b".").filter(|it| pattern.starts_with(it)).unwrap_or_default();
        [folder, &filename::expand(&pattern[folder.len()..], &self.file_fields())].concat()
    }

    /// The values for a file name pattern. `%N` stays unexpanded until the job has a node.
    fn file_fields(&self) -> filename::PatternValues<'a> {
        let task = self.array().map(|array| (JobId(array), self.index().unwrap_or(NO_TASK)));
        let name = self.spec.name.as_str();
        let user = self.owner.name.as_str();
        let node = self.batch_host().unwrap_or("%N");
        filename::PatternValues { job: JobId(self.view.id), task, name, user, node }
    }

    /// Resolves `name` against the job's working directory. Gives `None` if `name` is empty.
    fn path(&self, name: &[u8]) -> Option<Vec<u8>> {
        let folder = self.spec.work_dir.strip_suffix(b"/").unwrap_or(&self.spec.work_dir);
        Some(if *name.first()? == b'/' { name.into() } else { [folder, b"/", name].concat() })
    }
}
