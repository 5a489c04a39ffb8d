//! Submits a stored job again, with some of `sbatch`'s options changed. This is the part of
//! `muster retry` that needs `sbatch`'s own parser.

use std::env;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};

use bytes::Bytes;
use muster_client::console::Exit;
use muster_client::{ClusterConnection, console};
use muster_proto::v1::{Environment, Hint, JobSpec, Payload, gpu_request};

use super::script::{BatchScript, ScriptOrigin};
use super::{SbatchSettings, command, directives, submit};
use crate::job;
use crate::job::inherit::ExportOptions;
use crate::options::{CommandSyntax, ScannedWord};

const NAME: &str = "muster";
const SUBCOMMAND: &str = "retry";
/// The options that choose the environment. No specification has them.
const EXPORTING: [&str; 4] = ["export", "export-file", "get-user-env", "propagate"];
/// The options that no specification has, and that the next retry needs.
const RECORDED: [&str; 4] = ["export", "get-user-env", "propagate", "qos"];
const GPU_COUNTS: [&str; 4] = ["gpus", "gpus-per-node", "gpus-per-socket", "gpus-per-task"];
/// Stands in a stored command line for values that were erased with the environment.
const ERASED_VALUES: &[u8] = b"=...";

/// Options by their long names, each with its value, in the order in which they were given.
#[derive(Default)]
struct GivenOptions(Vec<(&'static str, Option<OsString>)>);

impl GivenOptions {
    /// Skips whatever is no option of this release, and keeps only the last `--export`.
    fn add(&mut self, syntax: &CommandSyntax<SbatchSettings>, words: &[OsString]) {
        for word in syntax.scan(words) {
            let Ok(ScannedWord::Option(option, value)) = word else { continue };
            if option.long == "export" {
                self.0.retain(|(long, _)| *long != "export");
            }
            self.0.push((option.long, value.map(OsString::from)));
        }
    }

    fn has(&self, names: &[&str]) -> bool {
        self.0.iter().any(|(long, _)| names.contains(long))
    }

    fn counts_cpus_in_tres(&self) -> bool {
        self.words(&["tres-per-task"]).iter().any(|word| word.to_string_lossy().contains("cpu"))
    }

    fn words(&self, names: &[&str]) -> Vec<OsString> {
        let named = self.0.iter().filter(|(long, _)| names.contains(long));
        named.map(|(long, value)| option_word(long, value.as_deref())).collect()
    }
}

fn option_word(long: &str, value: Option<&OsStr>) -> OsString {
    let mut word = OsString::from(format!("--{long}"));
    word.extend(value.into_iter().flat_map(|value| [OsStr::new("="), value]));
    word
}

/// The command line of `muster retry`: a job's id, and options of `sbatch` before or after it.
pub struct Resubmission {
    pub job: OsString,
    words: Vec<OsString>,
    changed: GivenOptions,
}

impl Resubmission {
    pub fn parse(mut words: Vec<OsString>) -> Result<Self, Exit> {
        let syntax = syntax();
        let mut scanner = syntax.scan(&words);
        let position = loop {
            match scanner.next().transpose()? {
                Some(ScannedWord::Option(..)) => {}
                Some(ScannedWord::Operand(_)) => break scanner.position(),
                None => return Err(Exit::error("no job is named")),
            }
        };
        let job = words.remove(position);
        let mut changed = GivenOptions::default();
        job::split_components(&syntax, &words)?.iter().for_each(|part| changed.add(&syntax, part));
        if changed.has(&["wrap"]) {
            return Err(Exit::error("a retry runs the job's own script, so it takes no --wrap"));
        }
        Ok(Self { job, words, changed })
    }

    /// Whether the option with this long name was given.
    pub fn changes(&self, long: &str) -> bool {
        self.changed.has(&[long])
    }

    /// `stored` has a specification for each component. The `payload` has no environment if that is
    /// gone.
    pub async fn submit(
        self,
        connection: ClusterConnection,
        stored: Vec<JobSpec>,
        payload: Payload,
    ) -> Result<(), Exit> {
        let syntax = syntax();
        let parts = job::split_components(&syntax, &self.words)?;
        if parts.len() > 1 && parts.len() != stored.len() {
            let (given, wanted) = (parts.len(), stored.len());
            return Err(Exit::error(format_args!(
                "the options are for {given} components, and the job has {wanted}"
            )));
        }
        let mut earlier = script_options(&syntax, &payload);
        let in_script = earlier.words(&RECORDED);
        earlier.add(&syntax, &typed_words(&payload));
        let here = job::current_dir()?;
        let mut specs = Vec::new();
        let mut whole = None;
        for (spec, words) in stored.into_iter().zip(parts.iter().cycle()) {
            let submit_dir = spec.submit_dir.clone();
            let mut settings = changed_settings(&syntax, spec, words, &earlier)?;
            let request = std::mem::take(&mut settings.job);
            let clusters = request.clusters.clone();
            let spec = request.finish("", &here, |it| console::notice(NAME, it))?;
            specs.push(JobSpec { submit_dir, ..spec });
            whole.get_or_insert((settings.flags, clusters));
        }
        let (flags, clusters) = whole.unwrap_or_default();

        let Payload { script, environment, invocation } = payload;
        let environment = self.environment(&syntax, environment, &mut earlier)?;
        // The line leaves out what the script has, since its values are erased and the script's are not.
        let mut line = vec![NAME.into(), SUBCOMMAND.into(), self.job.clone()];
        line.extend(earlier.words(&RECORDED).into_iter().filter(|word| !in_script.contains(word)));
        line.extend(self.words.iter().cloned());
        let arguments = os_words(&invocation.unwrap_or_default().arguments);
        let invocation = Some(job::invocation(&arguments, &line)?);
        let payload = Payload { script, environment: Some(environment), invocation };
        let keeps_limits = earlier.has(&["propagate"]) || self.changes("propagate");
        let request = job::submission(specs, payload, keeps_limits);
        submit(NAME, connection, request, flags, &clusters).await
    }

    /// The stored environment if there is one, and else the caller's under the job's own `--export`.
    fn environment(
        &self,
        syntax: &CommandSyntax<SbatchSettings>,
        stored: Option<Environment>,
        earlier: &mut GivenOptions,
    ) -> Result<Environment, Exit> {
        let export_options = |words: Vec<OsString>| -> Result<ExportOptions, Exit> {
            let mut settings = SbatchSettings::default();
            syntax.apply_words(&mut settings, &words)?;
            Ok(settings.inheritance)
        };
        let changed = self.changed.words(&EXPORTING);
        if self.changes("export") {
            earlier.0.retain(|(long, _)| *long != "export");
        }
        let Some(stored) = stored else {
            self.report_lost_environment(earlier);
            let words = [earlier.words(&["export", "get-user-env", "propagate"]), changed].concat();
            return export_options(words)?.for_job(env::vars_os());
        };
        if changed.is_empty() {
            return Ok(stored);
        }
        let variables = stored.variables.iter().filter_map(|entry| {
            let equals = entry.iter().position(|byte| *byte == b'=')?;
            let [name, value] = [&entry[..equals], &entry[equals + 1..]].map(OsStr::from_bytes);
            (name != "SLURM_EXPORT_ENV").then(|| (name.to_owned(), value.to_owned()))
        });
        let words = [earlier.words(&["export", "get-user-env"]), changed].concat();
        let made = export_options(words)?.for_job(variables)?;
        let limits = if self.changes("propagate") { made.limits } else { stored.limits };
        Ok(Environment { umask: stored.umask, limits, ..made })
    }

    /// Also leaves the erased values out of `--export`, so that the caller's value of the first is used.
    fn report_lost_environment(&self, earlier: &mut GivenOptions) {
        let job = self.job.display();
        let warn = |what: &str| console::notice(NAME, format_args!("warning: {what}"));
        console::notice(
            NAME,
            format_args!("the environment of job {job} is no longer kept, so yours is used"),
        );
        let lists = earlier.0.iter_mut().filter(|(long, _)| *long == "export");
        for list in lists.flat_map(|(_, list)| list) {
            if let Some(names) = list.as_bytes().strip_suffix(ERASED_VALUES) {
                *list = OsString::from_vec(names.into());
                warn("the values in the job's --export are gone too; give that option again");
            }
        }
        if earlier.has(&["export-file"]) && !self.changes("export-file") {
            warn("the variables of the job's --export-file are gone too; give that option again");
        }
    }
}

fn syntax() -> CommandSyntax<SbatchSettings> {
    let summary = "Submit a job again, with any of these options changed.";
    CommandSyntax { name: "muster retry", operands: "JOB", summary, ..command() }
}

fn os_words(words: &[Bytes]) -> Vec<OsString> {
    words.iter().map(|word| OsStr::from_bytes(word).into()).collect()
}

/// The options of the script's directives.
fn script_options(syntax: &CommandSyntax<SbatchSettings>, payload: &Payload) -> GivenOptions {
    let mut options = GivenOptions::default();
    let text = payload.script.to_vec();
    let script = BatchScript { origin: ScriptOrigin::Stdin, text, arguments: Vec::new() };
    options.add(syntax, &directives::read(&script).unwrap_or_default().words);
    options
}

/// The words after the name of the command that submitted the job.
fn typed_words(payload: &Payload) -> Vec<OsString> {
    let line = payload.invocation.as_ref().map(|it| os_words(&it.command_line));
    match &line.unwrap_or_default()[..] {
        [name, subcommand, _, words @ ..] if name == NAME && subcommand == SUBCOMMAND => {
            words.to_vec()
        }
        words => words.get(1..).unwrap_or_default().to_vec(),
    }
}

/// Applies `words` over one component's stored specification.
fn changed_settings(
    syntax: &CommandSyntax<SbatchSettings>,
    mut spec: JobSpec,
    words: &[OsString],
    earlier: &GivenOptions,
) -> Result<SbatchSettings, Exit> {
    let mut changed = GivenOptions::default();
    changed.add(syntax, words);
    clear_replaced(&mut spec, &changed, earlier);
    let work_dir = option_word("chdir", Some(OsStr::from_bytes(&spec.work_dir)));
    let mut settings = SbatchSettings::default();
    settings.job.name = Some(spec.name.clone());
    settings.job.resources = spec.resources.take().unwrap_or_default();
    settings.job.spec = spec;
    syntax.apply_words(&mut settings, &[work_dir])?;
    if let Some(word) = syntax.apply_words(&mut settings, words)?.first() {
        return Err(Exit::error(format_args!(
            "{} is no option; a retry takes one job, and keeps its script and arguments",
            word.display()
        )));
    }
    // `--gres` replaces an earlier `--gres`, whose GPUs were counted for each node.
    let asked = &mut settings.job.resources;
    let is_from_gres = asked.gpus.as_ref().is_some_and(|it| it.per() == gpu_request::Per::Node)
        && !earlier.has(&GPU_COUNTS);
    if settings.job.declines_gpus && is_from_gres {
        asked.gpus = None;
        asked.same_gpus.clear();
    }
    Ok(settings)
}

/// Clears the stored values that a changed option excludes, or that followed from its old value.
fn clear_replaced(spec: &mut JobSpec, changed: &GivenOptions, earlier: &GivenOptions) {
    if changed.has(&["account"]) && !earlier.has(&["qos"]) {
        spec.qos.clear();
    }
    let asked = spec.resources.get_or_insert_default();
    if changed.has(&GPU_COUNTS) {
        // Two options for GPUs together imply counts of tasks or nodes.
        if !asked.same_gpus.is_empty() {
            asked.tasks.take_if(|_| !earlier.has(&["ntasks"]));
            asked.tasks_per_node.take_if(|_| !earlier.has(&["ntasks-per-node"]));
            asked.min_nodes.take_if(|_| !earlier.has(&["nodes"]));
            asked.max_nodes.take_if(|_| !earlier.has(&["nodes"]));
        }
        asked.gpus = None;
        asked.same_gpus.clear();
    }
    asked.cpus_per_gpu.take_if(|_| changed.has(&["cpus-per-task"]));
    asked
        .cpus_per_task
        .take_if(|_| changed.has(&["cpus-per-gpu"]) || changed.counts_cpus_in_tres());
    asked.tasks_per_gpu.take_if(|_| changed.has(&["ntasks-per-node", "gpus-per-task"]));
    asked.tasks_per_node.take_if(|_| changed.has(&["ntasks-per-gpu"]));
    asked.threads_per_core.take_if(|_| changed.has(&["hint"]));
    asked.tasks_per_core.take_if(|_| changed.has(&["hint"]));
    if changed.has(&["threads-per-core", "ntasks-per-core", "extra-node-info"]) {
        asked.set_hint(Hint::None);
    }
    if changed.has(&["nodelist", "nodefile", "distribution"]) {
        asked.task_nodes.clear();
    }
}
