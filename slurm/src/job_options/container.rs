//! pyxis's options, and their variables.
//!
//! The variables are not those of the rows. As in pyxis, one counts only if neither the command line
//! nor the script gives its option, and a switch may also be `true`, `false`, `y` or `n`.

use muster_proto::v1::container_options::Reuse;
use muster_proto::v1::{ContainerMount, ContainerOptions, JobSpec};
use prost::Message;

use super::display;
use super::row::{OptionRow, flag, value};
use super::value::{CommandEnvironment, OptionError, OptionInput};
use crate::limits::{CONTAINER_NAME_BYTES, CONTAINER_OPTION_BYTES};
use crate::syntax::{ExpectedSyntax, image};

struct ContainerOption {
    long: &'static str,
    /// Empty for a switch, whose `set` is given `1`.
    placeholder: &'static str,
    help: &'static str,
    set: fn(&mut ContainerOptions, &str) -> Result<(), ExpectedSyntax>,
    /// The variable's value, or an empty text if the option was not given.
    show: fn(&ContainerOptions) -> String,
}

impl ContainerOption {
    /// The `--no-` forms have no variable.
    fn variable(&self) -> Option<String> {
        let name = format!("PYXIS_{}", self.long.replace('-', "_").to_ascii_uppercase());
        self.long.starts_with("container-").then_some(name)
    }
}

const OPTIONS: [ContainerOption; 16] = [
    ContainerOption {
        long: "container-image",
        placeholder: "IMAGE",
        help: "Run in a container: [USER@][REGISTRY#]IMAGE[:TAG], or the path of a squashfs file",
        set: |c, text| image::parse(text).map(|_| c.image = text.into()),
        show: |c| c.image.clone(),
    },
    ContainerOption {
        long: "container-mounts",
        placeholder: "LIST",
        help: "Mount each SOURCE[:TARGET[:FLAG+FLAG]] in the container",
        set: |c, text| add_each(&mut c.mounts, text, mount),
        show: |c| Vec::from_iter(c.mounts.iter().map(show_mount)).join(","),
    },
    ContainerOption {
        long: "container-workdir",
        placeholder: "PATH",
        help: "Start in this directory of the container",
        set: |c, text| path(text).map(|path| c.work_dir = path),
        show: |c| c.work_dir.clone(),
    },
    ContainerOption {
        long: "container-name",
        placeholder: "NAME",
        help: "Keep the container for later steps, or use the one that has this name",
        set: set_name,
        show: |c| match c.name.is_empty() {
            true => String::new(),
            false => format!("{}:{}", c.name, c.reuse().as_str_name().to_ascii_lowercase()),
        },
    },
    ContainerOption {
        long: "container-save",
        placeholder: "PATH",
        help: "Write the container to a squashfs file at the end",
        set: |c, text| match text.ends_with('/') {
            true => Err(ExpectedSyntax("the path of a file, not of a directory")),
            false => path(text).map(|path| c.save_path = path),
        },
        show: |c| c.save_path.clone(),
    },
    ContainerOption {
        long: "container-env",
        placeholder: "NAMES",
        help: "Let these variables of the job win over the image's",
        set: |c, text| add_each(&mut c.variables, text, variable_name),
        show: |c| c.variables.join(","),
    },
    ContainerOption {
        long: "container-unshare",
        placeholder: "LIST",
        help: "Give the container namespaces of its own: net, ipc, uts",
        set: |c, text| add_each(&mut c.unshared, text, namespace),
        show: |c| c.unshared.join(","),
    },
    ContainerOption {
        long: "container-mount-home",
        placeholder: "",
        help: "Mount the home directory in the container",
        set: |c, text| switch(text).map(|on| c.mounts_home = Some(on)),
        show: |c| show_switch(c.mounts_home),
    },
    ContainerOption {
        long: "no-container-mount-home",
        placeholder: "",
        help: "Do not mount it",
        set: |c, text| switch(text).map(|off| c.mounts_home = Some(!off)),
        show: |_| String::new(),
    },
    ContainerOption {
        long: "container-remap-root",
        placeholder: "",
        help: "Appear as root in the container, with no more rights than outside",
        set: |c, text| switch(text).map(|on| c.remaps_root = Some(on)),
        show: |c| show_switch(c.remaps_root),
    },
    ContainerOption {
        long: "no-container-remap-root",
        placeholder: "",
        help: "Do not appear as root",
        set: |c, text| switch(text).map(|off| c.remaps_root = Some(!off)),
        show: |_| String::new(),
    },
    ContainerOption {
        long: "container-entrypoint",
        placeholder: "",
        help: "Run the image's entrypoint first",
        set: |c, text| switch(text).map(|on| c.runs_entrypoint = Some(on)),
        show: |c| show_switch(c.runs_entrypoint),
    },
    ContainerOption {
        long: "no-container-entrypoint",
        placeholder: "",
        help: "Do not run it",
        set: |c, text| switch(text).map(|off| c.runs_entrypoint = Some(!off)),
        show: |_| String::new(),
    },
    ContainerOption {
        long: "container-entrypoint-log",
        placeholder: "",
        help: "Show what the entrypoint prints",
        set: |c, text| switch(text).map(|on| c.logs_entrypoint = Some(on)),
        show: |c| show_switch(c.logs_entrypoint),
    },
    ContainerOption {
        long: "container-writable",
        placeholder: "",
        help: "Let the container's files be changed",
        set: |c, text| switch(text).map(|on| c.is_writable = Some(on)),
        show: |c| show_switch(c.is_writable),
    },
    ContainerOption {
        long: "container-readonly",
        placeholder: "",
        help: "Do not let them be changed",
        set: |c, text| switch(text).map(|off| c.is_writable = Some(!off)),
        show: |c| show_switch(c.is_writable.map(|on| !on)),
    },
];

pub(super) fn rows() -> Vec<OptionRow> {
    let row = |option: &ContainerOption| match option.placeholder {
        "" => flag(option.long).help(option.help).sets("container", apply),
        placeholder => value(option.long, placeholder).help(option.help).sets("container", apply),
    };
    let image = row(&OPTIONS[0])
        .limit("the container's options", CONTAINER_OPTION_BYTES, |spec| {
            spec.container.as_deref().map_or(0, Message::encoded_len)
        })
        .shows("Container", |spec| {
            display::formatted(image_name(&spec.container).map(String::from))
        });
    [image].into_iter().chain(OPTIONS[1..].iter().map(row)).collect()
}

fn apply(spec: &mut JobSpec, value: OptionInput) -> Result<(), OptionError> {
    let option = OPTIONS.iter().find(|option| option.long == value.option);
    let option = option.expect("the rows are made from the same list");
    let text = value.given.map_or(Some("1"), |given| given.to_str());
    let container = spec.container.get_or_insert_default();
    let set = text.ok_or(ExpectedSyntax("UTF-8")).and_then(|text| (option.set)(container, text));
    // The value is never repeated, because it may hold a password.
    set.map_err(|expected| OptionError::misuse(format_args!("--{}: {expected}", option.long)))
}

/// Applies the variables to the options that were not given. Without an image or a name there is no
/// container, and the other options draw a warning.
pub fn settle(
    spec: &mut JobSpec,
    environment: &CommandEnvironment,
    warn: impl Fn(String),
) -> Result<(), OptionError> {
    let mut container = spec.container.take().map(|it| *it).unwrap_or_default();
    for option in &OPTIONS {
        let Some(name) = option.variable() else { continue };
        let text = (environment.variable)(&name);
        if !text.is_empty() && (option.show)(&container).is_empty() {
            (option.set)(&mut container, &text)
                .map_err(|expected| OptionError::misuse(format_args!("{name}: {expected}")))?;
        }
    }
    if container.image.is_empty() && container.name.is_empty() {
        if container != ContainerOptions::default() {
            warn("warning: the container options have no effect without --container-image or --container-name".into());
        }
        return Ok(());
    }
    spec.container = Some(container.into());
    Ok(())
}

/// The variables that give these options to a later `srun`.
pub fn variables(container: &ContainerOptions) -> impl Iterator<Item = (String, String)> {
    let pairs = OPTIONS.iter().filter_map(|it| Some((it.variable()?, (it.show)(container))));
    pairs.filter(|(_, value)| !value.is_empty())
}

/// The image that the options name, as commands show it.
pub fn image_name(container: &Option<Box<ContainerOptions>>) -> Option<&str> {
    Some(image::without_user(&container.as_ref()?.image)).filter(|name| !name.is_empty())
}

/// A list's option may be given several times.
fn add_each<T: PartialEq>(
    list: &mut Vec<T>,
    text: &str,
    parse: fn(&str) -> Result<T, ExpectedSyntax>,
) -> Result<(), ExpectedSyntax> {
    if text.len() > CONTAINER_OPTION_BYTES {
        return Err(ExpectedSyntax("a shorter list"));
    }
    for entry in text.split(',') {
        let entry = parse(entry)?;
        if !list.contains(&entry) {
            list.push(entry);
        }
    }
    Ok(())
}

fn path(text: &str) -> Result<String, ExpectedSyntax> {
    let is_sound = !text.is_empty() && !text.contains(char::is_control);
    is_sound.then(|| text.into()).ok_or(ExpectedSyntax("a path without control characters"))
}

fn mount(text: &str) -> Result<ContainerMount, ExpectedSyntax> {
    let mut parts = text.splitn(3, ':');
    let source = parts.next().unwrap_or_default();
    let target = parts.next().unwrap_or(source);
    let flags = parts.flat_map(|flags| flags.split('+')).filter(|flag| !flag.is_empty());
    let flags = Vec::from_iter(flags.map(String::from));
    let is_path = |text: &str| text.starts_with(['.', '/']);
    let is_flag =
        |flag: &String| flag.chars().all(|it| it.is_ascii_alphanumeric() || "=-_%.".contains(it));
    if !(is_path(source) || ["tmpfs", "umount"].contains(&source)) || !is_path(target) {
        return Err(ExpectedSyntax("SOURCE[:TARGET[:FLAGS]], with paths that begin with / or ."));
    }
    if !flags.iter().all(is_flag) {
        return Err(ExpectedSyntax("flags such as ro+rprivate"));
    }
    Ok(ContainerMount { source: path(source)?, target: path(target)?, flags })
}

fn show_mount(ContainerMount { source, target, flags }: &ContainerMount) -> String {
    format!("{source}:{target}:{}", flags.join("+"))
}

fn set_name(container: &mut ContainerOptions, text: &str) -> Result<(), ExpectedSyntax> {
    let (name, flag) = text.split_once(':').unwrap_or((text, ""));
    let reuse = Reuse::from_str_name(&flag.to_ascii_uppercase());
    let reuse = reuse.or(flag.is_empty().then_some(Reuse::Auto));
    container.set_reuse(reuse.ok_or(ExpectedSyntax("NAME[:auto|create|exec|no_exec]"))?);
    let is_odd = |it: char| it == '/' || it.is_control() || it.is_whitespace();
    if name.is_empty() || name.len() > CONTAINER_NAME_BYTES || name.contains(is_odd) {
        return Err(ExpectedSyntax("a short name without spaces or slashes"));
    }
    container.name = name.into();
    Ok(())
}

fn variable_name(text: &str) -> Result<String, ExpectedSyntax> {
    let is_sound = text.starts_with(|it: char| !it.is_ascii_digit())
        && text.chars().all(|it| it.is_ascii_alphanumeric() || it == '_');
    is_sound.then(|| text.into()).ok_or(ExpectedSyntax("names of variables, without values"))
}

fn namespace(text: &str) -> Result<String, ExpectedSyntax> {
    let is_known = ["ipc", "net", "uts"].contains(&text);
    is_known.then(|| text.into()).ok_or(ExpectedSyntax("net, ipc or uts"))
}

/// A switch, as pyxis's variables and settings have it.
pub(crate) fn switch(text: &str) -> Result<bool, ExpectedSyntax> {
    match text {
        "1" | "true" | "yes" | "y" => Ok(true),
        "0" | "false" | "no" | "n" => Ok(false),
        _ => Err(ExpectedSyntax("1 or 0")),
    }
}

fn show_switch(value: Option<bool>) -> String {
    value.map(|on| u8::from(on).to_string()).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn environment(variable: fn(&str) -> String) -> CommandEnvironment {
        CommandEnvironment { now: jiff::ZonedDateTime::now, absolute: |it| Ok(it.into()), variable }
    }

    fn given(words: &str) -> Result<JobSpec, OptionError> {
        let mut spec = JobSpec::default();
        for word in words.split(' ') {
            let (long, text) = word.split_once('=').map_or((word, None), |it| (it.0, Some(it.1)));
            let option = OPTIONS.iter().find(|option| option.long.ends_with(long)).unwrap().long;
            let environment = &environment(|_| String::new());
            apply(&mut spec, OptionInput { option, given: text.map(AsRef::as_ref), environment })?;
        }
        Ok(spec)
    }

    #[test]
    fn the_variables_of_salloc_give_srun_the_same_options() {
        let spec = given(
            "image=me@r.io#x:1 mounts=/a,./b:/c:ro+x-create=dir mounts=tmpfs:/t,/a name=n:no_exec \
             workdir=/w save=s env=A,B unshare=net mount-home no-container-remap-root readonly",
        );
        let container = *spec.unwrap().container.unwrap();
        assert_eq!(container.mounts.len(), 3);
        let mut read = ContainerOptions::default();
        for (name, text) in variables(&container) {
            let option = OPTIONS.iter().find(|it| it.variable().as_ref() == Some(&name)).unwrap();
            (option.set)(&mut read, &text).unwrap();
        }
        assert_eq!(read, container);
    }

    #[test]
    fn a_variable_counts_only_where_its_option_is_missing() {
        let mut spec = given("mounts=/mine writable").unwrap();
        let environment = environment(|name| match name {
            "PYXIS_CONTAINER_IMAGE" => "x".into(),
            "PYXIS_CONTAINER_MOUNTS" => "/other".into(),
            "PYXIS_CONTAINER_READONLY" | "PYXIS_CONTAINER_REMAP_ROOT" => "true".into(),
            _ => String::new(),
        });
        settle(&mut spec, &environment, |warning| panic!("{warning}")).unwrap();
        assert_eq!(spec, given("image=x mounts=/mine writable remap-root").unwrap());
    }

    #[test]
    fn options_without_an_image_are_dropped_with_a_warning() {
        let mut spec = given("workdir=/w").unwrap();
        let warnings = std::cell::Cell::new(0);
        settle(&mut spec, &environment(|_| String::new()), |_| warnings.set(warnings.get() + 1))
            .unwrap();
        assert_eq!((spec.container, warnings.get()), (None, 1));
    }

    #[test]
    fn bad_values_are_refused() {
        let bad = "image= image=me:secret@r.io#x mounts=a:/b mounts=/a:b mounts=/a,,/b mounts=tmpfs \
                   mounts=/a:/b:r;o name= name=a/b name=a:often save=dir/ env=A=1 env=1A env= \
                   unshare=pid workdir=";
        for word in bad.split(' ') {
            assert!(!given(word).unwrap_err().message.contains("secret"), "{word}");
        }
    }
}
