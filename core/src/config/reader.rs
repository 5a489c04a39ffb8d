//! Walks the files line by line, then gives each partition its nodes.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::{Path, PathBuf};

use muster_proto::v1::node_config::DeclaredState;
use muster_proto::v1::{Config, NodeConfig};

use super::draft::{self, Draft};
use super::key::{Table, text};
use super::node::{self, DownNodes, Node, NodeSet};
use super::partition::{self, Partition};
use super::source::{self, SOCKET_KEY};
use super::{
    ConfigError, FILE_BYTES, INCLUDE_DEPTH, INCLUDES, MEMBERSHIPS, Note, NoteKind, Parsed, Place,
    check, cluster, enforcement, gres,
};
use crate::limits::{HOSTLIST_HOSTS, PARTITIONS, PATH_BYTES};
use crate::syntax::hostlist;

type Pair<'a> = (&'a str, &'a [u8]);

pub struct Reader<'a> {
    main: &'a Path,
    read: &'a mut dyn FnMut(&Path) -> io::Result<Vec<u8>>,
    bytes_read: usize,
    includes: usize,
    config: Config,
    socket: Option<PathBuf>,
    notes: Notes,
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
#[derive(Clone, Copy)]
enum File {
    Slurm,
    Gres,
    Cgroup,
}

impl<'a> Reader<'a> {
    pub fn new(main: &'a Path, read: &'a mut dyn FnMut(&Path) -> io::Result<Vec<u8>>) -> Self {
        Self {
            main,
            read,
            bytes_read: 0,
            includes: 0,
            config: cluster::defaults(),
            socket: None,
            notes: Notes::default(),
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

    pub fn finish(mut self) -> Result<Parsed, ConfigError> {
        let whole = Place { file: self.main.into(), line: 0 };
        self.file(self.main, &whole, 0)?;
        if self.config.nodes.is_empty() {
            return Err(whole.error("there is no NodeName line"));
        }
        self.resolve_partitions()?;
        self.resolve_down_nodes()?;
        self.gres_file()?;
        self.cgroup_file()?;
        self.draft.settle(&mut self.config);
        check::check(&self.config).map_err(|cause| whole.error(cause))?;
        let Notes { list: notes, supported, .. } = self.notes;
        Ok(Parsed { config: self.config, socket: self.socket, notes, supported })
    }

    /// It may be missing, and says nothing of a cluster whose nodes declare no `Gres`.
    fn gres_file(&mut self) -> Result<(), ConfigError> {
        if self.config.nodes.iter().all(|node| node.gpus.is_empty() && node.resources.is_empty()) {
            return Ok(());
        }
        self.optional_file(gres::FILE_NAME, File::Gres)?;
        gres::apply(&self.gres_lines, &mut self.config.nodes, &self.indexes)
    }

    /// An empty one turns off all that it could turn on, as in Slurm.
    fn cgroup_file(&mut self) -> Result<(), ConfigError> {
        if self.optional_file(enforcement::FILE_NAME, File::Cgroup)? {
            self.draft.cgroup_file.get_or_insert_default();
        }
        Ok(())
    }

    /// Reads the file of this name beside the main one, and tells whether there is one.
    fn optional_file(&mut self, name: &str, kind: File) -> Result<bool, ConfigError> {
        let path = self.main.with_file_name(name);
        let text = match (self.read)(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(false),
            text => text.map_err(|error| {
                Place { file: path.as_path().into(), line: 0 }
                    .error(format_args!("cannot read it: {error}"))
            })?,
        };
        self.reading = kind;
        self.text(&path, &text, 0).map(|()| true)
    }

    fn file(&mut self, path: &Path, named_at: &Place, depth: usize) -> Result<(), ConfigError> {
        let name = if depth == 0 { "it".into() } else { format!("{path:?}") };
        let text = (self.read)(path)
            .map_err(|error| named_at.error(format_args!("cannot read {name}: {error}")))?;
        self.text(path, &text, depth)
    }

    fn text(&mut self, path: &Path, text: &[u8], depth: usize) -> Result<(), ConfigError> {
        let mut place = Place { file: path.into(), line: 0 };
        self.bytes_read += text.len();
        if self.bytes_read > FILE_BYTES {
            return Err(place
                .error(format_args!("the configuration is larger than {} MiB", FILE_BYTES >> 20)));
        }
        if text.contains(&0) {
            return Err(place.error("it is in UTF-16, or is not text; save it as UTF-8"));
        }
        for (number, line) in source::lines(text) {
            place.line = number;
            match source::include(&line) {
                Some(name) => {
                    let included =
                        self.included(name, depth).map_err(|cause| place.error(cause))?;
                    self.file(&included, &place, depth + 1)?;
                }
                None => self.line(&line, &place, depth).map_err(|cause| place.error(cause))?,
            }
        }
        Ok(())
    }

    fn included(&mut self, name: &[u8], depth: usize) -> Result<PathBuf, String> {
        self.includes += 1;
        if depth == INCLUDE_DEPTH {
            return Err(format!(
                "Include goes more than {INCLUDE_DEPTH} deep; does a file include itself?"
            ));
        }
        if self.includes > INCLUDES {
            return Err(format!("more than {INCLUDES} files are included"));
        }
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
        let pairs = source::pairs(line)?;
        match self.reading {
            File::Slurm => self.slurm_line(&pairs, place, depth),
            File::Gres => self.gres_line(&pairs, place),
            File::Cgroup => {
                let file = self.draft.cgroup_file.get_or_insert_default();
                self.notes.apply(&enforcement::TABLE, file, &pairs, place)
            }
        }
    }

    fn gres_line(&mut self, pairs: &[Pair], place: &Place) -> Result<(), String> {
        let mut line = gres::Line::default();
        self.notes.apply(&gres::TABLE, &mut line, pairs, place)?;
        if let Some(subject) = line.check()? {
            self.notes.add(NoteKind::Unsupported, subject, place);
        }
        self.gres_lines.push((place.clone(), line));
        Ok(())
    }

    fn cluster_line(&mut self, pairs: &[Pair], place: &Place) -> Result<(), String> {
        pairs.iter().try_for_each(|&pair @ (key, _)| match draft::TABLE.supports(key) {
            true => self.notes.apply(&draft::TABLE, &mut self.draft, &[pair], place),
            false => self.notes.apply(&cluster::TABLE, &mut self.config, &[pair], place),
        })
    }

    fn slurm_line(&mut self, pairs: &[Pair], place: &Place, depth: usize) -> Result<(), String> {
        let Some((&(key, value), rest)) = pairs.split_first() else { return Ok(()) };
        let first = key.to_ascii_lowercase();
        if ["downnodes", "nodename", "nodeset", "partitionname", "mustersocket"].contains(&&*first)
        {
            self.notes.support(key, place);
        }
        match first.as_str() {
            "nodename" => self.nodes(text(key, value)?, rest, place),
            "nodeset" => self.node_set(text(key, value)?, rest, place),
            "partitionname" => self.partition(text(key, value)?, rest, place),
            "downnodes" => {
                let mut down = DownNodes { state: DeclaredState::Down, reason: String::new() };
                self.notes.apply(&node::DOWN_TABLE, &mut down, rest, place)?;
                self.down_nodes.push((place.clone(), text(key, value)?.into(), down));
                Ok(())
            }
            "frontendname" => {
                self.notes.add(NoteKind::Unsupported, key.into(), place);
                Ok(())
            }
            _ if !key.eq_ignore_ascii_case(SOCKET_KEY) => self.cluster_line(pairs, place),
            // Commands look for it there and no further.
            _ if depth > 0 || value.is_empty() || !rest.is_empty() => {
                Err(format!("{SOCKET_KEY} takes a path, on a line of its own in the main file"))
            }
            _ => {
                self.socket = Some(source::beside(self.main, value));
                Ok(())
            }
        }
    }

    fn nodes(&mut self, list: &str, pairs: &[Pair], place: &Place) -> Result<(), String> {
        let mut node = self.node_defaults.clone();
        self.notes.apply(&node::TABLE, &mut node, pairs, place)?;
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
        for node in node.finish(names)? {
            check::node(&node)?;
            if self.indexes.insert(node.name.clone(), self.config.nodes.len()).is_some() {
                return Err(format!("node {} is declared twice", node.name));
            }
            self.config.nodes.push(node);
        }
        Ok(())
    }

    fn node_set(&mut self, name: &str, pairs: &[Pair], place: &Place) -> Result<(), String> {
        if self.sets.len() == PARTITIONS {
            return Err(format!("there are more than {PARTITIONS} node sets"));
        }
        let mut set = NodeSet::default();
        self.notes.apply(&node::SET_TABLE, &mut set, pairs, place)?;
        self.sets.push((place.clone(), name.into(), set));
        Ok(())
    }

    fn partition(&mut self, name: &str, pairs: &[Pair], place: &Place) -> Result<(), String> {
        let mut partition = self.partition_defaults.clone();
        self.notes.apply(&partition::TABLE, &mut partition, pairs, place)?;
        if name.eq_ignore_ascii_case("DEFAULT") {
            self.partition_defaults = partition;
            return Ok(());
        }
        if self.partitions.len() == PARTITIONS {
            return Err(format!("there are more than {PARTITIONS} partitions"));
        }
        let config = &mut partition.config;
        config.name = name.into();
        // A default time that was inherited may well be past this partition's limit.
        config.default_time_minutes.take_if(|minutes| *minutes > config.max_time_minutes);
        check::partition(config)?;
        for (_, Partition { config: earlier, .. }) in &mut self.partitions {
            if earlier.name == name {
                return Err(format!("partition {name} is declared twice"));
            }
            earlier.is_default &= !config.is_default;
        }
        self.partitions.push((place.clone(), partition));
        Ok(())
    }

    fn resolve_down_nodes(&mut self) -> Result<(), ConfigError> {
        let mut members = Members {
            nodes: &self.config.nodes,
            indexes: &self.indexes,
            sets: BTreeMap::new(),
            left: MEMBERSHIPS,
        };
        let mut marked = BTreeMap::new();
        for (place, list, down) in &self.down_nodes {
            let indexes = members.of(list).map_err(|cause| place.error(cause))?;
            marked.extend(indexes.into_iter().map(|index| (index, down)));
        }
        for (index, down) in marked {
            let node = &mut self.config.nodes[index];
            node.set_state(down.state);
            node.reason.clone_from(&down.reason);
        }
        Ok(())
    }

    fn resolve_partitions(&mut self) -> Result<(), ConfigError> {
        let nodes = &self.config.nodes;
        let mut members =
            Members { nodes, indexes: &self.indexes, sets: BTreeMap::new(), left: MEMBERSHIPS };
        for (place, name, set) in &self.sets {
            members.declare(name, set).map_err(|cause| place.error(cause))?;
        }
        for (place, Partition { mut config, nodes: list }) in self.partitions.drain(..) {
            let indexes = members.of(&list).map_err(|cause| place.error(cause))?;
            config.nodes = indexes.into_iter().map(|index| nodes[index].name.clone()).collect();
            self.config.partitions.push(config);
        }
        Ok(())
    }
}

/// Turns lists of nodes, node sets and `ALL` into indexes of nodes.
struct Members<'a> {
    nodes: &'a [NodeConfig],
    indexes: &'a BTreeMap<String, usize>,
    sets: BTreeMap<&'a str, BTreeSet<usize>>,
    /// Of [`MEMBERSHIPS`].
    left: usize,
}

impl<'a> Members<'a> {
    fn declare(&mut self, name: &'a str, set: &NodeSet) -> Result<(), String> {
        let mut members = self.of(&set.nodes)?;
        if let Some(feature) = &set.feature {
            members.extend(
                (0..self.nodes.len()).filter(|&index| self.nodes[index].features.contains(feature)),
            );
            self.spend(members.len())?;
        }
        if self.indexes.contains_key(name) || self.sets.insert(name, members).is_some() {
            return Err(format!("a node or another node set is already named {name:?}"));
        }
        Ok(())
    }

    fn of(&mut self, list: &str) -> Result<BTreeSet<usize>, String> {
        let mut members = BTreeSet::new();
        for name in hostlist::expand(list).map_err(|error| format!("Nodes: {error}"))? {
            let found: Vec<_> = match (self.indexes.get(&name), self.sets.get(name.as_str())) {
                (Some(&index), _) => vec![index],
                (_, Some(set)) => set.iter().copied().collect(),
                _ if name.eq_ignore_ascii_case("ALL") => (0..self.nodes.len()).collect(),
                _ => return Err(format!("no NodeName or NodeSet line declares {name:?}")),
            };
            self.spend(found.len().max(1))?;
            members.extend(found);
        }
        Ok(members)
    }

    fn spend(&mut self, count: usize) -> Result<(), String> {
        let left = self.left.checked_sub(count);
        self.left = left.ok_or_else(|| {
            format!("partitions and node sets list more than {MEMBERSHIPS} nodes in all")
        })?;
        Ok(())
    }
}

#[derive(Default)]
struct Notes {
    list: Vec<Note>,
    said: BTreeSet<(NoteKind, String)>,
    supported: Vec<(Place, String)>,
}

impl Notes {
    fn apply<T>(
        &mut self,
        table: &Table<T>,
        target: &mut T,
        pairs: &[Pair],
        place: &Place,
    ) -> Result<(), String> {
        for (key, value) in pairs {
            match table.apply(target, key, value)? {
                Some((kind, subject)) => self.add(kind, subject, place),
                None => self.support(key, place),
            }
        }
        Ok(())
    }

    fn support(&mut self, key: &str, place: &Place) {
        if !self.supported.iter().any(|(_, known)| known.eq_ignore_ascii_case(key)) {
            self.supported.push((place.clone(), key.into()));
        }
    }

    fn add(&mut self, kind: NoteKind, subject: String, place: &Place) {
        if self.said.insert((kind, subject.clone())) {
            self.list.push(Note { place: place.clone(), kind, subject });
        }
    }
}
