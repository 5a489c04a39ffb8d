//! `plugstack.conf`, which names SPANK plugins. None can be loaded, so it is read only to say so.

use super::unbuilt::{Finding, Unbuilt, changes, warns};
use super::value::is_any;

pub const FILE_NAME: &str = "plugstack.conf";
/// The key that names the file, and so accepts its loss in `MusterIgnore`.
pub const KEY: &str = "PlugStackConfig";

static REQUIRED: Unbuilt = changes("", "jobs would run without this SPANK plugin");
static OPTIONAL: Unbuilt = warns("", "jobs run without this SPANK plugin");
static PYXIS: Unbuilt = warns("", "there is no --container-image");

pub enum Line {
    /// A glob pattern.
    Include(String),
    Plugin(Finding),
}

pub fn line(line: &[u8]) -> Result<Line, String> {
    let line = String::from_utf8_lossy(line);
    let mut words = line.split_ascii_whitespace();
    let (need, path) = (words.next().unwrap_or_default(), words.next().unwrap_or_default());
    let name = path.rsplit('/').next().unwrap_or_default();
    let row = match need {
        _ if path.is_empty() || !is_any(need, &["include", "optional", "required"]) => {
            return Err("expected required, optional or include, and then a path".into());
        }
        _ if is_any(need, &["include"]) => return Ok(Line::Include(path.into())),
        _ if name == "spank_pyxis.so" => &PYXIS,
        _ if is_any(need, &["optional"]) => &OPTIONAL,
        _ => &REQUIRED,
    };
    Ok(Line::Plugin(Finding { key: KEY, option: name.into(), row }))
}
