//! Walks the files line by line, then gives each partition its nodes. An error does not stop it.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};

use muster_proto::v1::node_config::DeclaredState;
use muster_proto::v1::{Config, NodeConfig};

use super::draft::{self, Draft};
use super::key::text;
use super::members::Members;
use super::node::{self, DownNodes, Node, NodeSet};
use super::notes::Notes;
use super::partition::{self, Partition};
use super::source::{self, Pair, SOCKET_KEY};
use super::unbuilt::Finding;
use super::{
    ConfigError, ERRORS, FILE_BYTES, Files, INCLUDE_DEPTH, INCLUDES, Parsed, Place, check, cluster,
    database, enforcement, gres, plugstack,
};
use crate::limits::{HOSTLIST_HOSTS, PARTITIONS, PATH_BYTES};
use crate::syntax::hostlist;

pub struct Reader<'a> {
    main: &'a Path,
    files: Files<'a>,
    bytes_read: usize,
    includes: usize,
    config: Config,
    socket: Option<PathBuf>,
    notes: Notes,
    errors: Vec<ConfigError>,
    /// An error may have cost a node its declaration, so that one is missing is no further error.
    may_lack_nodes: bool,
    node_defaults: Node,
    partition_defaults: Partition,
    /// Each node's index in `config.nodes`.
    indexes: BTreeMap<String, usize>,
    sets: Vec<(Place, String, NodeSet)>,
    partitions: Vec<(Place, Partition)>,
    /// Each with its host list, which is resolved once all nodes are known.
    down_nodes: Vec<(Place, String, DownNodes)>,
    gres_lines: Vec<(Place, gres::Line)>,
    draft: Draft,
    reading: File,
}

/// Whose keys the lines have. An included file has those of the file that includes it.
#[derive(Clone, Copy, PartialEq)]
enum File {
    Slurm,
    Gres,
    Cgroup,
    Database,
    Plugstack,
}

impl<'a> Reader<'a> {
    pub fn new(main: &'a Path, files: Files<'a>) -> Self {
        Self {
            main,
            files,
            bytes_read: 0,
            includes: 0,
            config: cluster::defaults(),
            socket: None,
            notes: Notes::default(),
            errors: Vec::new(),
            may_lack_nodes: false,
            node_defaults: Node::default(),
            partition_defaults: Partition::default(),
            indexes: BTreeMap::new(),
            sets: Vec::new(),
            partitions: Vec::new(),
            down_nodes: Vec::new(),
            gres_lines: Vec::new(),
            draft: Draft::default(),
            reading: File::Slurm,
        }
    }

    pub fn finish(mut self) -> Parsed {
        let whole = Place::whole(self.main);
        self.file(self.main, &whole, 0);
        if !self.may_lack_nodes {
            if self.config.nodes.is_empty() {
                self.fail(&whole, "there is no NodeName line");
            }
            self.resolve_members();
        }
        self.gres_file();
        self.cgroup_file();
        self.database_file();
        self.plugstack_file();
        self.draft.settle(&mut self.config);
        let checked = match self.errors.is_empty() {
            true => check::check(&self.config),
            false => check::cluster(&self.config),
        };
        self.errors.extend(checked.err().map(|cause| whole.error(cause)));
        self.errors.truncate(ERRORS);
        let (notes, supported) = self.notes.settle(&self.config, &self.draft);
        Parsed {
            enforced_by: enforcement::ground(&self.draft.plugins, self.draft.cgroup_file.as_ref()),
            config: self.config,
            socket: self.socket,
            errors: self.errors,
            notes,
            supported,
        }
    }

    fn fail(&mut self, place: &Place, cause: impl std::fmt::Display) {
        self.errors.push(place.error(cause));
    }

    fn fail_each(&mut self, place: &Place, causes: Vec<String>) {
        self.errors.extend(causes.into_iter().map(|cause| place.error(cause)));
    }

    /// It may be missing, and says nothing of a cluster whose nodes declare no `Gres`.
    fn gres_file(&mut self) {
        if self.config.nodes.iter().all(|node| node.gpus.is_empty() && node.resources.is_empty()) {
            return;
        }
        let errors = self.errors.len();
        self.optional_file(&self.main.with_file_name(gres::FILE_NAME), File::Gres);
        // Without all its lines, the counts would not add up.
        if self.errors.len() == errors {
            self.errors.extend(gres::apply(
                &self.gres_lines,
                &mut self.config.nodes,
                &self.indexes,
            ));
        }
    }

    /// An empty one turns off all that it could turn on, as in Slurm.
    fn cgroup_file(&mut self) {
        if self.optional_file(&self.main.with_file_name(enforcement::FILE_NAME), File::Cgroup) {
            self.draft.cgroup_file.get_or_insert_default();
        }
    }

    fn database_file(&mut self) {
        let exists =
            self.optional_file(&self.main.with_file_name(database::FILE_NAME), File::Database);
        if let Some(place) = self.draft.database_named_at.as_ref().filter(|_| !exists) {
            let effect = "names slurmdbd, and no slurmdbd.conf is beside this file: if yours has \
                          PrivateData, copy it here";
            self.notes.warn(place, "AccountingStorageType", effect.into());
        }
    }

    fn plugstack_file(&mut self) {
        let name = self.draft.plugstack.as_deref().unwrap_or(plugstack::FILE_NAME.as_bytes());
        self.optional_file(&source::beside(self.main, name), File::Plugstack);
    }

    /// Tells whether there is such a file.
    fn optional_file(&mut self, path: &Path, kind: File) -> bool {
        self.reading = kind;
        match (self.files.read)(path) {
            Ok(text) => self.text(path, &text, 0),
            Err(error) if error.kind() == io::ErrorKind::NotFound => return false,
            Err(_) if kind == File::Database => {
                let (key, row) = (database::FILE_NAME, &database::UNREADABLE);
                self.notes.add(Finding { key, option: String::new(), row }, &Place::whole(path));
            }
            Err(error) => self.fail(&Place::whole(path), format_args!("cannot read it: {error}")),
        }
        true
    }

    fn file(&mut self, path: &Path, named_at: &Place, depth: usize) {
        match (self.files.read)(path) {
            Ok(text) => self.text(path, &text, depth),
            Err(error) => {
                let name = if depth == 0 { "it".into() } else { format!("{path:?}") };
                self.skip(named_at, format!("cannot read {name}: {error}"));
            }
        }
    }

    /// An error that leaves a line or a file unread.
    fn skip(&mut self, place: &Place, cause: String) {
        self.may_lack_nodes = true;
        self.fail(place, cause);
    }

    fn text(&mut self, path: &Path, text: &[u8], depth: usize) {
        let mut place = Place::whole(path);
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
        for (number, line) in source::lines(text) {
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

    /// Whether a limit has been passed, so that no more is read.
    fn is_exhausted(&self) -> bool {
        self.errors.len() >= ERRORS || self.bytes_read > FILE_BYTES || self.includes > INCLUDES
    }

    fn include(&mut self, path: &Path, place: &Place, depth: usize) -> Result<(), String> {
        if depth == INCLUDE_DEPTH {
            // Each level above would meet the same error.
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
            name => Ok(source::beside(
                self.main,
                name.replace("%c", &self.config.cluster_name).as_bytes(),
            )),
        }
    }

    fn line(&mut self, line: &[u8], place: &Place, depth: usize) -> Result<(), String> {
        if let Some(name) = source::include(line).filter(|_| self.reading != File::Plugstack) {
            return self.include(&self.included(name)?, place, depth);
        }
        let causes = match self.reading {
            File::Slurm => return self.slurm_line(&source::pairs(line)?, place, depth),
            File::Gres => return self.gres_line(&source::pairs(line)?, place),
            File::Plugstack => return self.plugstack_line(line, place, depth),
            File::Cgroup => {
                let file = self.draft.cgroup_file.get_or_insert_default();
                self.notes.apply(&enforcement::TABLE, file, &source::pairs(line)?, place)
            }
            File::Database if database::holds_password(line) => Vec::new(),
            File::Database => {
                let pairs = source::pairs(line).map_err(|_| "expected KEY=VALUE")?;
                self.notes.apply(&database::TABLE, &mut self.draft.database_privacy, &pairs, place)
            }
        };
        self.fail_each(place, causes);
        Ok(())
    }

    fn plugstack_line(&mut self, line: &[u8], place: &Place, depth: usize) -> Result<(), String> {
        match plugstack::line(line)? {
            plugstack::Line::Plugin(finding) => self.notes.add(finding, place),
            plugstack::Line::Include(pattern) => {
                for path in (self.files.glob)(&source::beside(&place.file, pattern.as_bytes())) {
                    self.include(&path, place, depth)?;
                }
            }
        }
        Ok(())
    }

    fn gres_line(&mut self, pairs: &[Pair], place: &Place) -> Result<(), String> {
        let mut line = gres::Line::default();
        let causes = self.notes.apply(&gres::TABLE, &mut line, pairs, place);
        if causes.is_empty() {
            line.check()?.into_iter().for_each(|finding| self.notes.add(finding, place));
            self.gres_lines.push((place.clone(), line));
        }
        self.fail_each(place, causes);
        Ok(())
    }

    fn cluster_line(&mut self, pairs: &[Pair], place: &Place) {
        for &pair @ (key, _) in pairs {
            self.draft.observe(pair, place);
            let causes = match draft::TABLE.supports(key) {
                true => self.notes.apply(&draft::TABLE, &mut self.draft, &[pair], place),
                false => self.notes.apply(&cluster::TABLE, &mut self.config, &[pair], place),
            };
            self.fail_each(place, causes);
        }
    }

    /// Returns an error only if what the line declares is lost with it.
    fn slurm_line(&mut self, pairs: &[Pair], place: &Place, depth: usize) -> Result<(), String> {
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
            // Commands look for it there and no further.
            _ if depth > 0 || value.is_empty() || !rest.is_empty() => self.fail(
                place,
                format_args!("{SOCKET_KEY} takes a path, on a line of its own in the main file"),
            ),
            _ => self.socket = Some(source::beside(self.main, value)),
        }
        Ok(())
    }

    fn nodes(&mut self, list: &str, pairs: &[Pair], place: &Place) -> Result<(), String> {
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

    /// A node that is wrong still gets its name, so that its partitions are not wrong too.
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

    fn node_set(&mut self, name: &str, pairs: &[Pair], place: &Place) -> Result<(), String> {
        if self.sets.len() == PARTITIONS {
            return Err(format!("there are more than {PARTITIONS} node sets"));
        }
        let mut set = NodeSet::default();
        let causes = self.notes.apply(&node::SET_TABLE, &mut set, pairs, place);
        self.fail_each(place, causes);
        self.sets.push((place.clone(), name.into(), set));
        Ok(())
    }

    /// Returns the cause of each error.
    fn partition(&mut self, name: &str, pairs: &[Pair], place: &Place) -> Vec<String> {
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
        // A default time that was inherited may well be past this partition's limit.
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
        let mut members = Members::new(nodes, &self.indexes);
        for (place, name, set) in &self.sets {
            self.errors.extend(members.declare(name, set).err().map(|cause| place.error(cause)));
        }
        let mut resolve = |list: &str, place: &Place| {
            let found = (self.errors.len() < ERRORS).then(|| members.of(list));
            let found = found.transpose().map_err(|cause| self.errors.push(place.error(cause)));
            found.ok().flatten().unwrap_or_default()
        };
        for (place, Partition { mut config, nodes: list }) in self.partitions.drain(..) {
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
