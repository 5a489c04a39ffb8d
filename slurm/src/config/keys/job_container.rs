//! `JobContainerType` and the keys of `job_container.conf`, which give each job private folders.

use std::collections::BTreeSet;
use std::path::{Component, Path};

use muster_proto::v1::{Config, JobContainer, JobContainerLine, PrivateDirs};

use crate::config::check::{ensure, name};
use crate::config::table::key::{ConfigKey, KeyTable, key, put, shown_key, unsupported};
use crate::config::table::unbuilt::not_needed;
use crate::config::table::value::{ValueError, boolean, either, is_any, list, program, whole};
use crate::limits::{HOSTLIST_HOSTS, PATH_BYTES};
use crate::private_dirs::{NO_BASE_PATH, dirs, has_base_path, merge, source_name};
use crate::syntax::{ExpectedSyntax, hostlist};

pub const FILE_NAME: &str = "job_container.conf";
pub const LINES: usize = 1024;
const DIRS: usize = 32;
/// Root runs programs and looks up users inside a job's mounts, so no user may replace these.
const SYSTEM_FOLDERS: &str = "/bin /dev /etc /lib /lib64 /proc /run /sbin /sys /usr/bin /usr/lib /usr/lib64 /var/lib /var/run";

pub const KEYS: &[ConfigKey<Config>] = &[
    shown_key("JobContainerType", plugin, |c| {
        either(c.job_container.is_some(), "job_container/tmpfs", "(null)")
    }),
    key("NamespaceType", plugin),
];

fn plugin(config: &mut Config, text: &str) -> Result<(), ValueError> {
    let is_tmpfs = is_any(text, &["job_container/tmpfs", "namespace/tmpfs", "tmpfs"]);
    config.job_container = is_tmpfs.then(JobContainer::default);
    unsupported(list(text).filter(|_| !is_tmpfs))
}

/// One row for the key of a line that sets a field of its `PrivateDirs`.
macro_rules! setting {
    ($name:literal, $field:ident, $parse:expr) => {
        shown_key(
            $name,
            |line, text| {
                put(&mut line.settings.get_or_insert_default().$field, $parse(text).map(Some))
            },
            |line| Some(line.settings.as_ref()?.$field.as_ref()?.to_string()),
        )
    };
}

pub const TABLE: KeyTable<JobContainerLine> = KeyTable {
    place: FILE_NAME,
    supported: &[&[
        shown_key("NodeName", |line, text| put(&mut line.nodes, nodes(text)), show_nodes),
        setting!("BasePath", base_path, base_path),
        setting!("AutoBasePath", makes_base_path, boolean),
        setting!("Dirs", dirs, folders),
        setting!("Shared", is_shared, boolean),
        setting!("InitScript", init_script, script),
        setting!("CloneNSScript", clone_script, script),
        setting!("CloneNSScript_Wait", clone_script_wait_s, whole),
        setting!("CloneNSEpilog", clone_epilog, script),
        setting!("CloneNSEpilog_Wait", clone_epilog_wait_s, whole),
    ]],
    // It says where slurmstepd itself runs.
    unbuilt: &[not_needed("EntireStepInNS")],
};

fn nodes(text: &str) -> Result<Vec<String>, ExpectedSyntax> {
    let names = hostlist::expand(text).ok().filter(|names| !names.is_empty());
    Ok(BTreeSet::from_iter(names.ok_or(ExpectedSyntax("a host list"))?).into_iter().collect())
}

fn show_nodes(line: &JobContainerLine) -> Option<String> {
    let mut names = line.nodes.clone();
    hostlist::sort(&mut names);
    (!names.is_empty()).then(|| hostlist::fold(names))
}

fn is_plain_path(text: &str) -> bool {
    text.starts_with('/')
        && text.len() <= PATH_BYTES
        && !text.contains(char::is_control)
        && Path::new(text).components().all(|part| part != Component::ParentDir)
}

fn base_path(text: &str) -> Result<String, ExpectedSyntax> {
    match text {
        _ if is_any(text, &[NO_BASE_PATH]) => Ok(NO_BASE_PATH.into()),
        _ if is_plain_path(text) => Ok(text.into()),
        _ => Err(ExpectedSyntax("an absolute path, or none")),
    }
}

fn script(text: &str) -> Result<String, ExpectedSyntax> {
    program(text).ok().filter(|path| is_plain_path(path)).ok_or(ExpectedSyntax("an absolute path"))
}

fn folders(text: &str) -> Result<String, ExpectedSyntax> {
    let folders = Vec::from_iter(list(text).map(|folder| folder.trim_end_matches('/')));
    if !(1..=DIRS).contains(&folders.len()) || !folders.iter().all(|it| is_plain_path(it)) {
        return Err(ExpectedSyntax("1 to 32 absolute paths below /, separated by commas"));
    }
    let holds = |outer: &str, inner: &str| Path::new(inner).starts_with(outer);
    for (index, folder) in folders.iter().enumerate() {
        if SYSTEM_FOLDERS.split(' ').any(|system| holds(folder, system)) {
            return Err(ExpectedSyntax("folders that hide none of the system's, such as /etc"));
        }
        let clashes = |other: &&str| {
            holds(other, folder)
                || holds(folder, other)
                || source_name(other) == source_name(folder)
        };
        if folders[..index].iter().any(clashes) {
            return Err(ExpectedSyntax("folders of which none repeats or holds another"));
        }
    }
    Ok(folders.join(","))
}

/// Validates the lines, whether they came from a file or over the wire.
pub fn check(JobContainer { lines }: &JobContainer) -> Result<(), String> {
    let names = lines.iter().flat_map(|line| &line.nodes);
    ensure!(
        lines.len() <= LINES && names.count() <= HOSTLIST_HOSTS,
        "it has more than {LINES} lines, or names more than {HOSTLIST_HOSTS} nodes"
    );
    for (index, line) in lines.iter().enumerate() {
        let is_sound = line.nodes.is_sorted() && line.nodes.iter().all(|node| name(node).is_ok());
        ensure!(is_sound, "NodeName has a name that no node can have");
        for (key, value) in TABLE.describe(line).into_iter().filter(|(key, _)| *key != "NodeName") {
            TABLE.apply(&mut JobContainerLine::default(), key, value.as_bytes())?;
        }
        let holding =
            lines.iter().enumerate().filter(|(at, it)| *at == index || it.nodes.is_empty());
        let settings: PrivateDirs = merge(holding.map(|(_, line)| line));
        let base = settings.base_path();
        ensure!(
            dirs(&settings).all(|dir| Path::new(dir) != Path::new(base)),
            "BasePath {base} cannot also be in Dirs"
        );
    }
    Ok(())
}

/// Says why the file may not do what was meant.
pub fn doubt(JobContainer { lines }: &JobContainer) -> Option<&'static str> {
    let mut with_base = lines.iter().filter(|line| has_base_path(line)).peekable();
    if with_base.peek().is_none() {
        return Some("is on no line, so jobs share /tmp and /dev/shm");
    }
    let is_for_all = |line: &&JobContainerLine| line.nodes.is_empty();
    with_base.skip_while(is_for_all).any(|line| is_for_all(&line)).then_some(
        "without NodeName overrides the NodeName lines before it, as in Slurm; put it first",
    )
}

/// The keys and values of each line.
pub fn describe(config: &Config) -> impl Iterator<Item = Vec<(&'static str, String)>> {
    config.job_container.iter().flat_map(|file| &file.lines).map(|line| TABLE.describe(line))
}

#[cfg(test)]
mod tests {
    use crate::config::tests::parse_files;
    use crate::config::{ParsedConfig, differences};
    use crate::private_dirs::{dirs, of_node};

    const MAIN: &str =
        "NodeName=n[1-12]\nJobContainerType=job_container/tmpfs\nPrologFlags=Contain";

    fn read(text: &str) -> Result<ParsedConfig, String> {
        let files = [("slurm.conf", MAIN.as_bytes()), (super::FILE_NAME, text.as_bytes())];
        parse_files(&files).map_err(|error| error.to_string())
    }

    #[test]
    fn a_nodes_line_overrides_the_others() {
        let text = "BasePath=/a Dirs=/tmp/,/var/tmp CloneNSScript_Wait=3\nNodeName=n[2,10] BasePath=NONE
            NodeName=n[3-4] BasePath=/b/%n AutoBasePath=false\nAutoBasePath=true\nEntireStepInNS=true";
        let config = read(text).unwrap().config;
        let shown = |node| {
            let it = of_node(&config, node)?;
            let folders = Vec::from_iter(dirs(&it)).join(" ");
            Some(format!("{} {} {folders}", it.base_path(), it.makes_base_path()))
        };
        assert_eq!(shown("n1").unwrap(), "/a true /tmp /var/tmp");
        assert_eq!(shown("n3").unwrap(), "/b/%n false /tmp /var/tmp");
        assert_eq!([shown("n2"), shown("n10")], [None, None]);
    }

    #[test]
    fn a_file_that_may_not_do_what_was_meant_draws_a_warning() {
        for (text, warning) in [
            ("AutoBasePath=true", "BasePath is on no line"),
            ("NodeName=n1 BasePath=none\nBasePath=/a", "overrides the NodeName lines"),
        ] {
            assert!(read(text).unwrap().notes[0].verdict().contains(warning), "{text}");
        }
        assert_eq!(read("BasePath=/a\nNodeName=n1 BasePath=none").unwrap().notes, []);
    }

    #[test]
    fn a_fault_is_named() {
        for (text, cause) in [
            ("BasePath=scratch", "an absolute path"),
            ("BasePath=/tmp/", "cannot also be in Dirs"),
            ("Dirs=/s\nNodeName=n1 BasePath=/s", "cannot also be in Dirs"),
            ("BasePath=/a Dirs=/", "absolute paths below /"),
            ("BasePath=/a Dirs=/tmp/../etc", "absolute paths below /"),
            ("BasePath=/a Dirs=/var", "none of the system's"),
            ("BasePath=/a Dirs=/tmp/x,/tmp", "holds another"),
            ("BasePath=/a InitScript=init.sh", "an absolute path"),
            ("NodeName= BasePath=/a", "a host list"),
            ("BasePth=/a", "is not a key of job_container.conf"),
        ] {
            let error = read(text).unwrap_err();
            assert!(error.contains(cause) && error.contains(super::FILE_NAME), "{error}");
        }
        let error = parse_files(&[("slurm.conf", MAIN.as_bytes())]).unwrap_err().to_string();
        assert!(error.contains("needs a job_container.conf"), "{error}");
    }

    #[test]
    fn a_change_is_listed() {
        let [old, new] = ["BasePath=/a", "BasePath=/b"].map(|text| read(text).unwrap().config);
        assert_eq!(differences(&old, &new), ["job_container.conf line=1: BasePath /a -> /b"]);
    }
}
