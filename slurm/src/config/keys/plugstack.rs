//! Reads `plugstack.conf`, which names SPANK plugins. Muster loads no plugins, so the file only
//! yields notes, and the settings of pyxis, whose work Muster does itself.

use muster_proto::v1::ContainerParameters;

use super::containers;
use crate::config::table::unbuilt::{UnbuiltRule, UnbuiltSetting, changes, warns};
use crate::config::table::value::is_any;

pub const FILE_NAME: &str = "plugstack.conf";
/// The key that gives the file's path. `MusterIgnore` accepts the missing plugins under this name.
pub const KEY: &str = "PlugStackConfig";

static REQUIRED: UnbuiltRule = changes("", "jobs would run without this SPANK plugin");
static OPTIONAL: UnbuiltRule = warns("", "jobs run without this SPANK plugin");
static PYXIS: UnbuiltRule = warns("", "Muster runs containers itself, without this setting");

pub enum PlugstackLine {
    /// A glob pattern.
    Include(String),
    Plugin(UnbuiltSetting),
    /// With the arguments that Muster lacks.
    Pyxis(ContainerParameters, Vec<UnbuiltSetting>),
}

pub fn line(line: &[u8]) -> Result<PlugstackLine, String> {
    let line = String::from_utf8_lossy(line);
    let mut words = line.split_ascii_whitespace();
    let need = words.next().unwrap_or_default();
    let path = words.next().unwrap_or_default();
    let name = path.rsplit('/').next().unwrap_or_default();
    let rule = match need {
        _ if path.is_empty() || !is_any(need, &["include", "optional", "required"]) => {
            return Err("expected required, optional or include, and then a path".into());
        }
        _ if is_any(need, &["include"]) => return Ok(PlugstackLine::Include(path.into())),
        _ if name == "spank_pyxis.so" => return pyxis(words),
        _ if is_any(need, &["optional"]) => &OPTIONAL,
        _ => &REQUIRED,
    };
    Ok(PlugstackLine::Plugin(UnbuiltSetting { key: KEY, option: name.into(), rule }))
}

fn pyxis<'a>(arguments: impl Iterator<Item = &'a str>) -> Result<PlugstackLine, String> {
    // That is pyxis's default, which a site that has pyxis relies on.
    let mut parameters = ContainerParameters { keeps_named: true, ..<_>::default() };
    let unknown = containers::read(&mut parameters, arguments).map_err(|it| it.to_string())?;
    let note = |option: &str| UnbuiltSetting { key: KEY, option: option.into(), rule: &PYXIS };
    Ok(PlugstackLine::Pyxis(parameters, unknown.into_iter().map(note).collect()))
}
