//! Reads the configuration files line by line, and then gives each partition its nodes. Reading
//! goes on after an error.

mod job_container_file;
mod lua_files;
mod node_lists;
mod notes;

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};

use muster_proto::v1::node_config::DeclaredState;
use muster_proto::v1::topology::Kind as TopologyKind;
use muster_proto::v1::{Config, NodeConfig};

use self::node_lists::NodeListResolver;
use self::notes::NoteCollector;
pub use self::notes::{ConfigNote, NoteKind};
use crate::config::bounds::{ERRORS, FILE_BYTES, INCLUDE_DEPTH, INCLUDES};
use crate::config::error::{ConfigError, FileLine};
use crate::config::keys::deferred::DeferredSettings;
use crate::config::keys::node::{DownNodes, NodeLine, NodeSet};
use crate::config::keys::partition::PartitionLine;
use crate::config::keys::{
    cgroup, cluster, deferred, gres, job_programs, node, partition, plugstack, power, slurmdbd,
    topology, unbuilt,
};
use crate::config::lexer::{KeyValue, SOCKET_KEY};
use crate::config::table::key::text;
use crate::config::table::unbuilt::UnbuiltSetting;
use crate::config::{check, lexer};
use crate::limits::{HOSTLIST_HOSTS, PARTITIONS, PATH_BYTES};
use crate::syntax::hostlist;

/// The result of reading the configuration files, with every error and note.
#[derive(Debug, PartialEq)]
pub struct ParsedConfig {
    pub config: Config,
    /// The value of `MusterSocket`.
    pub socket: Option<PathBuf>,
    /// The errors, in the order of the files. If there are any, `config` is incomplete.
    pub errors: Vec<ConfigError>,
    /// The notes, worst first and without repeats.
    pub notes: Vec<ConfigNote>,
    /// Names the settings that decide which limits the nodes enforce.
    pub enforced_by: &'static str,
    /// Each key that takes effect, with the line where it first appears.
    pub supported: Vec<(FileLine, String)>,
}

impl ParsedConfig {
    /// The settings for which the file is refused, unless `MusterIgnore` names them.
    pub fn refused(&self) -> impl Iterator<Item = &ConfigNote> {
        self.notes.iter().filter(|note| note.kind == NoteKind::Refused)
    }
}

/// The caller's functions for reading configuration files.
pub struct ConfigFiles<'a> {
    pub read: &'a mut dyn FnMut(&Path) -> io::Result<Vec<u8>>,
    /// Lists the paths that match a glob pattern.
    pub glob: &'a dyn Fn(&Path) -> Vec<PathBuf>,
}

/// The state of one reading of the files. Call `new` and then `finish`, which reads `slurm.conf`,
/// then the optional files beside it, and checks the result.
pub struct ConfigReader<'a> {
    main: &'a Path,
    files: ConfigFiles<'a>,
    bytes_read: usize,
    includes: usize,
    config: Config,
    socket: Option<PathBuf>,
    notes: NoteCollector,
    errors: Vec<ConfigError>,
    /// Set once an error may have cost a node its declaration. A missing node is then not reported
    /// as a further error.
    may_lack_nodes: bool,
    node_defaults: NodeLine,
    partition_defaults: PartitionLine,
    /// Each node's index in `config.nodes`.
    indexes: BTreeMap<String, usize>,
    sets: Vec<(FileLine, String, NodeSet)>,
    partitions: Vec<(FileLine, PartitionLine)>,
    /// The `DownNodes` lines, each with its host list, which is resolved once all nodes are known.
    down_nodes: Vec<(FileLine, String, DownNodes)>,
    gres_lines: Vec<(FileLine, gres::GresLine)>,
    deferred: DeferredSettings,
    reading: FileKind,
}

/// Decides which keys a line may have. An included file is of the same kind as the file that
/// includes it.
#[derive(Clone, Copy, PartialEq)]
enum FileKind {
    Slurm,
    Gres,
    Cgroup,
    Database,
    Plugstack,
    Topology,
    JobContainer,
}

impl<'a> ConfigReader<'a> {
    pub fn new(main: &'a Path, files: ConfigFiles<'a>) -> Self {
        Self {
            main,
            files,
            bytes_read: 0,
            includes: 0,
            config: cluster::defaults(),
            socket: None,
            notes: NoteCollector::default(),
            errors: Vec::new(),
            may_lack_nodes: false,
            node_defaults: NodeLine::default(),
            partition_defaults: PartitionLine::default(),
            indexes: BTreeMap::new(),
            sets: Vec::new(),
            partitions: Vec::new(),
            down_nodes: Vec::new(),
            gres_lines: Vec::new(),
            deferred: DeferredSettings::default(),
            reading: FileKind::Slurm,
        }
    }

    pub fn finish(mut self) -> ParsedConfig {
        let whole = FileLine::whole(self.main);
        self.file(self.main, &whole, 0);
        if !self.may_lack_nodes {
            if self.config.nodes.is_empty() && self.config.max_node_count == 0 {
                self.fail(&whole, "there is no NodeName line");
            }
            self.resolve_members();
        }
        self.gres_file();
        self.cgroup_file();
        self.database_file();
        self.plugstack_file();
        self.topology_file();
        self.job_container_file();
        self.lua_files();
        self.unread_files();
        self.deferred.settle(&mut self.config);
        self.settle_programs(&whole);
        let checked = match self.errors.is_empty() {
            true => check::check(&self.config),
            false => check::cluster(&self.config),
        };
        self.errors.extend(checked.err().map(|cause| whole.error(cause)));
        self.errors.truncate(ERRORS);
        let (notes, supported) = self.notes.settle(&self.config, &self.deferred);
        ParsedConfig {
            enforced_by: cgroup::decided_by(
                &self.deferred.plugins,
                self.deferred.cgroup_file.as_ref(),
            ),
            config: self.config,
            socket: self.socket,
            errors: self.errors,
            notes,
            supported,
        }
    }

    fn settle_programs(&mut self, whole: &FileLine) {
        job_programs::settle(&mut self.config);
        power::drop_defaults(&mut self.config);
        if power::is_asked_for(&self.config) && crate::power::saving(&self.config).is_none() {
            let effect = "has no effect without both ResumeProgram and SuspendProgram";
            self.notes.warn(whole, "SuspendTime", effect.into());
        }
    }

    fn fail(&mut self, place: &FileLine, cause: impl std::fmt::Display) {
        self.errors.push(place.error(cause));
    }

    fn fail_each(&mut self, place: &FileLine, causes: Vec<String>) {
        self.errors.extend(causes.into_iter().map(|cause| place.error(cause)));
    }

    /// Reads `gres.conf`, which is optional. The file is not read if no node declares a `Gres`.
    fn gres_file(&mut self) {
        if self.config.nodes.iter().all(|node| node.gpus.is_empty() && node.resources.is_empty()) {
            return;
        }
        let errors = self.errors.len();
        self.optional_file(&self.main.with_file_name(gres::FILE_NAME), FileKind::Gres);
        // If a line of `gres.conf` was lost to an error, the counts would not add up.
        if self.errors.len() == errors {
            self.errors.extend(gres::apply(
                &self.gres_lines,
                &mut self.config.nodes,
                &self.indexes,
            ));
        }
    }

    /// Reads `cgroup.conf`. As in Slurm, an empty file turns off every constraint.
    fn cgroup_file(&mut self) {
        if self.optional_file(&self.main.with_file_name(cgroup::FILE_NAME), FileKind::Cgroup) {
            self.deferred.cgroup_file.get_or_insert_default();
        }
    }

    fn database_file(&mut self) {
        let exists =
            self.optional_file(&self.main.with_file_name(slurmdbd::FILE_NAME), FileKind::Database);
        if let Some(place) = self.deferred.database_named_at.as_ref().filter(|_| !exists) {
            let effect = "names slurmdbd, and no slurmdbd.conf is beside this file: if yours has \
                          PrivateData, copy it here";
            self.notes.warn(place, "AccountingStorageType", effect.into());
        }
    }

    fn plugstack_file(&mut self) {
        let name = self.deferred.plugstack.as_deref().unwrap_or(plugstack::FILE_NAME.as_bytes());
        self.optional_file(&lexer::beside(self.main, name), FileKind::Plugstack);
    }

    /// As in Slurm, `topology.conf` is read only if `TopologyPlugin` asks for it.
    fn topology_file(&mut self) {
        if self.config.topology.as_ref().is_some_and(|it| it.kind() != TopologyKind::Flat) {
            self.optional_file(&self.main.with_file_name(topology::FILE_NAME), FileKind::Topology);
        }
    }

    fn unread_files(&mut self) {
        for (key, rule) in &unbuilt::UNREAD_FILES {
            let path = self.main.with_file_name(key);
            if !(self.files.read)(&path).is_err_and(|it| it.kind() == io::ErrorKind::NotFound) {
                let setting = UnbuiltSetting { key, option: String::new(), rule };
                self.notes.add(setting, &FileLine::whole(&path));
            }
        }
    }

    /// Reads the file if it exists, and returns whether it does.
    fn optional_file(&mut self, path: &Path, kind: FileKind) -> bool {
        self.reading = kind;
        match (self.files.read)(path) {
            Ok(text) => self.text(path, &text, 0),
            Err(error) if error.kind() == io::ErrorKind::NotFound => return false,
            Err(_) if kind == FileKind::Database => {
                let key = slurmdbd::FILE_NAME;
                let rule = &slurmdbd::UNREADABLE;
                self.notes.add(
                    UnbuiltSetting { key, option: String::new(), rule },
                    &FileLine::whole(path),
                );
            }
            Err(error) => {
                self.fail(&FileLine::whole(path), format_args!("cannot read it: {error}"))
            }
        }
        true
    }

    fn file(&mut self, path: &Path, named_at: &FileLine, depth: usize) {
        match (self.files.read)(path) {
            Ok(text) => self.text(path, &text, depth),
            Err(error) => {
                let name = if depth == 0 { "it".into() } else { format!("{path:?}") };
                self.skip(named_at, format!("cannot read {name}: {error}"));
            }
        }
    }

    /// Records an error that leaves a line or a file unread.
    fn skip(&mut self, place: &FileLine, cause: String) {
        self.may_lack_nodes = true;
        self.fail(place, cause);
    }

    fn text(&mut self, path: &Path, text: &[u8], depth: usize) {
        let mut place = FileLine::whole(path);
        if self.is_exhausted() {
            return;
        }
        self.bytes_read += text.len();
        if self.bytes_read > FILE_BYTES {
            let cause = format!("the configuration is larger than {} MiB", FILE_BYTES >> 20);
            return self.skip(&place, cause);
        }
        if text.contains(&0) {
            return self.skip(&place, "it is in UTF-16, or is not text; save it as UTF-8".into());
        }
        for (number, line) in lexer::lines(text) {
            if self.is_exhausted() {
                self.may_lack_nodes = true;
                return;
            }
            place.line = number;
            if let Err(cause) = self.line(&line, &place, depth) {
                self.skip(&place, cause);
            }
        }
    }

    /// Whether a limit on errors, bytes or includes has been reached, so that reading must stop.
    fn is_exhausted(&self) -> bool {
        self.errors.len() >= ERRORS || self.bytes_read > FILE_BYTES || self.includes > INCLUDES
    }

    fn include(&mut self, path: &Path, place: &FileLine, depth: usize) -> Result<(), String> {
        if depth == INCLUDE_DEPTH {
            // Stop reading, because each enclosing file would report the same error.
            self.includes = INCLUDES + 1;
            return Err(format!(
                "Include goes more than {INCLUDE_DEPTH} deep; does a file include itself?"
            ));
        }
        self.includes += 1;
        if self.includes > INCLUDES {
            return Err(format!("more than {INCLUDES} files are included"));
        }
        self.file(path, place, depth + 1);
        Ok(())
    }

    fn included(&self, name: &[u8]) -> Result<PathBuf, String> {
        match text("Include", name)? {
            name if name.is_empty() || name.len() > PATH_BYTES => {
                Err(format!("Include takes a path of 1 to {PATH_BYTES} bytes"))
            }
            name => Ok(lexer::beside(
                self.main,
                name.replace("%c", &self.config.cluster_name).as_bytes(),
            )),
        }
    }

    fn line(&mut self, line: &[u8], place: &FileLine, depth: usize) -> Result<(), String> {
        if let Some(name) = lexer::include(line).filter(|_| self.reading != FileKind::Plugstack) {
            return self.include(&self.included(name)?, place, depth);
        }
        let causes = match self.reading {
            FileKind::Slurm => return self.slurm_line(&lexer::pairs(line)?, place, depth),
            FileKind::Gres => return self.gres_line(&lexer::pairs(line)?, place),
            FileKind::Plugstack => return self.plugstack_line(line, place, depth),
            FileKind::Topology => {
                let mut values = topology::TopologyLine::default();
                let causes =
                    self.notes.apply(&topology::TABLE, &mut values, &lexer::pairs(line)?, place);
                if causes.is_empty() {
                    values.add_to(self.config.topology.get_or_insert_default())?;
                }
                causes
            }
            FileKind::JobContainer => self.job_container_line(&lexer::pairs(line)?, place),
            FileKind::Cgroup => {
                let file = self.deferred.cgroup_file.get_or_insert_default();
                self.notes.apply(&cgroup::TABLE, file, &lexer::pairs(line)?, place)
            }
            FileKind::Database if slurmdbd::holds_password(line) => Vec::new(),
            FileKind::Database => {
                let pairs = lexer::pairs(line).map_err(|_| "expected KEY=VALUE")?;
                self.notes.apply(
                    &slurmdbd::TABLE,
                    &mut self.deferred.database_privacy,
                    &pairs,
                    place,
                )
            }
        };
        self.fail_each(place, causes);
        Ok(())
    }

    fn plugstack_line(
        &mut self,
        line: &[u8],
        place: &FileLine,
        depth: usize,
    ) -> Result<(), String> {
        match plugstack::line(line)? {
            plugstack::PlugstackLine::Plugin(setting) => self.notes.add(setting, place),
            plugstack::PlugstackLine::Pyxis(parameters, unbuilt) => {
                self.config.containers.get_or_insert(parameters);
                unbuilt.into_iter().for_each(|setting| self.notes.add(setting, place));
            }
            plugstack::PlugstackLine::Include(pattern) => {
                for path in (self.files.glob)(&lexer::beside(&place.file, pattern.as_bytes())) {
                    self.include(&path, place, depth)?;
                }
            }
        }
        Ok(())
    }

    fn gres_line(&mut self, pairs: &[KeyValue], place: &FileLine) -> Result<(), String> {
        let mut line = gres::GresLine::default();
        let causes = self.notes.apply(&gres::TABLE, &mut line, pairs, place);
        if causes.is_empty() {
            line.check()?.into_iter().for_each(|setting| self.notes.add(setting, place));
            self.gres_lines.push((place.clone(), line));
        }
        self.fail_each(place, causes);
        Ok(())
    }

    fn cluster_line(&mut self, pairs: &[KeyValue], place: &FileLine) {
        for &pair @ (key, _) in pairs {
            self.deferred.observe(pair, place);
            let causes = match deferred::TABLE.supports(key) {
                true => self.notes.apply(&deferred::TABLE, &mut self.deferred, &[pair], place),
                false => self.notes.apply(&cluster::TABLE, &mut self.config, &[pair], place),
            };
            self.fail_each(place, causes);
        }
    }

    /// Reads a line of `slurm.conf`. Returns an error only if what the line declares is lost, and
    /// records other errors itself.
    fn slurm_line(
        &mut self,
        pairs: &[KeyValue],
        place: &FileLine,
        depth: usize,
    ) -> Result<(), String> {
        let Some((&(key, value), rest)) = pairs.split_first() else { return Ok(()) };
        let first = key.to_ascii_lowercase();
        if ["downnodes", "nodename", "nodeset", "partitionname", "mustersocket"].contains(&&*first)
        {
            self.notes.support(key, place);
        }
        match first.as_str() {
            "nodename" => self.nodes(text(key, value)?, rest, place)?,
            "nodeset" => self.node_set(text(key, value)?, rest, place)?,
            "partitionname" => {
                let causes = self.partition(text(key, value)?, rest, place);
                self.fail_each(place, causes);
            }
            "downnodes" => {
                let mut down = DownNodes { state: DeclaredState::Down, reason: String::new() };
                let causes = self.notes.apply(&node::DOWN_TABLE, &mut down, rest, place);
                self.fail_each(place, causes);
                self.down_nodes.push((place.clone(), text(key, value)?.into(), down));
            }
            "frontendname" => self.cluster_line(&pairs[..1], place),
            _ if !key.eq_ignore_ascii_case(SOCKET_KEY) => self.cluster_line(pairs, place),
            // Commands look for `MusterSocket` only at the start of a line of the main file.
            _ if depth > 0 || value.is_empty() || !rest.is_empty() => self.fail(
                place,
                format_args!("{SOCKET_KEY} takes a path, on a line of its own in the main file"),
            ),
            _ => self.socket = Some(lexer::beside(self.main, value)),
        }
        Ok(())
    }

    fn nodes(&mut self, list: &str, pairs: &[KeyValue], place: &FileLine) -> Result<(), String> {
        let mut node = self.node_defaults.clone();
        let causes = self.notes.apply(&node::TABLE, &mut node, pairs, place);
        self.fail_each(place, causes);
        if list.eq_ignore_ascii_case("DEFAULT") {
            self.node_defaults = node;
            return Ok(());
        }
        let names = hostlist::expand(list).map_err(|error| format!("NodeName: {error}"))?;
        if names.is_empty() {
            return Err("NodeName names no node".into());
        }
        if self.indexes.len() + names.len() > HOSTLIST_HOSTS {
            return Err(format!("there are more than {HOSTLIST_HOSTS} nodes"));
        }
        let declared_cpus = node.declared_cpus();
        let nodes = node.finish(names)?;
        if let Some(cpus) = declared_cpus.filter(|&cpus| cpus != nodes[0].cpus) {
            let effect = format!(
                "is {cpus}, which is not the number of sockets, cores or threads, so as in Slurm it becomes {}",
                nodes[0].cpus
            );
            self.notes.warn(place, "CPUs", effect);
        }
        let mut first_fault = None;
        for node in nodes {
            let fault = self.declare(node).err();
            first_fault = first_fault.or(fault);
        }
        self.fail_each(place, Vec::from_iter(first_fault));
        Ok(())
    }

    /// Adds a node. An invalid node is still declared by name, so that its partitions report no
    /// further errors.
    fn declare(&mut self, node: NodeConfig) -> Result<(), String> {
        if self.indexes.contains_key(&node.name) {
            return Err(format!("node {} is declared twice", node.name.escape_debug()));
        }
        self.indexes.insert(node.name.clone(), self.config.nodes.len());
        let checked = check::node(&node);
        self.config.nodes.push(match checked {
            Ok(()) => node,
            Err(_) => NodeConfig { name: node.name, ..NodeConfig::default() },
        });
        checked
    }

    fn node_set(&mut self, name: &str, pairs: &[KeyValue], place: &FileLine) -> Result<(), String> {
        if self.sets.len() == PARTITIONS {
            return Err(format!("there are more than {PARTITIONS} node sets"));
        }
        let mut set = NodeSet::default();
        let causes = self.notes.apply(&node::SET_TABLE, &mut set, pairs, place);
        self.fail_each(place, causes);
        self.sets.push((place.clone(), name.into(), set));
        Ok(())
    }

    /// Reads a `PartitionName` line, and returns the cause of each error.
    fn partition(&mut self, name: &str, pairs: &[KeyValue], place: &FileLine) -> Vec<String> {
        let mut partition = self.partition_defaults.clone();
        let mut causes = self.notes.apply(&partition::TABLE, &mut partition, pairs, place);
        if name.eq_ignore_ascii_case("DEFAULT") {
            self.partition_defaults = partition;
            return causes;
        }
        if self.partitions.len() == PARTITIONS {
            return vec![format!("there are more than {PARTITIONS} partitions")];
        }
        let config = &mut partition.config;
        config.name = name.into();
        // An inherited `DefaultTime` may exceed this partition's `MaxTime`.
        config.default_time_minutes.take_if(|minutes| *minutes > config.max_time_minutes);
        causes.extend(check::partition(config).err());
        if self.partitions.iter().any(|(_, earlier)| earlier.config.name == name) {
            causes.push(format!("partition {} is declared twice", name.escape_debug()));
        }
        for (_, earlier) in &mut self.partitions {
            earlier.config.is_default &= !config.is_default;
        }
        self.partitions.push((place.clone(), partition));
        causes
    }

    /// Finds the nodes of each node set, partition and `DownNodes` line.
    fn resolve_members(&mut self) {
        let nodes = &self.config.nodes;
        let mut members = NodeListResolver::new(nodes, &self.indexes);
        for (place, name, set) in &self.sets {
            self.errors.extend(members.declare(name, set).err().map(|cause| place.error(cause)));
        }
        for (_, partition) in self.partitions.iter_mut().filter(|_| self.config.max_node_count > 0)
        {
            partition.config.open_to = members.open_terms(&partition.nodes);
        }
        for kept in self.config.power.iter_mut().flat_map(|power| &mut power.kept_nodes) {
            // The list may name dynamic nodes, which no line declares. It then stays as it is.
            if let Ok(indexes) = members.of(&kept.nodes) {
                kept.nodes = hostlist::fold(indexes.into_iter().map(|index| &nodes[index].name));
            }
        }
        let mut resolve = |list: &str, place: &FileLine| {
            let found = (self.errors.len() < ERRORS).then(|| members.of(list));
            let found = found.transpose().map_err(|cause| self.errors.push(place.error(cause)));
            found.ok().flatten().unwrap_or_default()
        };
        for (place, PartitionLine { mut config, nodes: list }) in self.partitions.drain(..) {
            let indexes = resolve(&list, &place).into_iter();
            config.nodes = indexes.map(|index| nodes[index].name.clone()).collect();
            self.config.partitions.push(config);
        }
        let mut marked = BTreeMap::new();
        for (place, list, down) in &self.down_nodes {
            marked.extend(resolve(list, place).into_iter().map(|index| (index, down)));
        }
        for (index, down) in marked {
            let node = &mut self.config.nodes[index];
            node.set_state(down.state);
            node.reason.clone_from(&down.reason);
        }
    }
}
