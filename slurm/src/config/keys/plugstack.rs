//! Reads `plugstack.conf`, which names SPANK plugins. Muster loads no plugins, so the file only
//! yields notes.

use crate::config::table::unbuilt::{UnbuiltRule, UnbuiltSetting, changes, warns};
use crate::config::table::value::is_any;

pub const FILE_NAME: &str = "plugstack.conf";
/// The key that gives the file's path. `MusterIgnore` accepts the missing plugins under this name.
pub const KEY: &str = "PlugStackConfig";

static REQUIRED: UnbuiltRule = changes("", "jobs would run without this SPANK plugin");
static OPTIONAL: UnbuiltRule = warns("", "jobs run without this SPANK plugin");
static PYXIS: UnbuiltRule = warns("", "there is no --container-image");

pub enum PlugstackLine {
    /// A glob pattern.
    Include(String),
    Plugin(UnbuiltSetting),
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
        _ if name == "spank_pyxis.so" => &PYXIS,
        _ if is_any(need, &["optional"]) => &OPTIONAL,
        _ => &REQUIRED,
    };
    Ok(PlugstackLine::Plugin(UnbuiltSetting { key: KEY, option: name.into(), rule }))
}
