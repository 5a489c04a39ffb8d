//! The value of a field as a script sees it, and the reasons for which a written value is refused.

use bytes::Bytes;
use mlua::{IntoLua, Lua};

pub const NO_VAL16: i64 = 0xfffe;
pub const NO_VAL: i64 = 0xffff_fffe;
pub const INFINITE: i64 = 0xffff_ffff;
pub const NICE_OFFSET: i64 = 1 << 31;
/// These two exceed Lua's integers, so they are floats, as in Slurm.
pub const NO_VAL64: f64 = (u64::MAX - 1) as f64;
pub const MEM_PER_CPU: f64 = (1_u64 << 63) as f64;

#[derive(Clone, Debug, PartialEq)]
pub enum Value {
    Nil,
    Boolean(bool),
    /// An integer prints as `4` and not as `4.0`, as every number does in Lua 5.1.
    Integer(i64),
    Float(f64),
    Text(Bytes),
}

/// Why what a script wrote cannot be done.
#[derive(Debug, PartialEq)]
pub enum Rejection {
    /// Slurm refuses the value too, with this error number.
    Invalid(i32),
    /// Muster lacks what the value asks for. The text names the field.
    Unsupported(String),
}

impl Value {
    /// An empty text is `nil`.
    pub fn text(text: impl AsRef<[u8]>) -> Self {
        match text.as_ref() {
            [] => Self::Nil,
            bytes => Self::Text(Bytes::copy_from_slice(bytes)),
        }
    }

    pub fn integer(number: impl TryInto<i64>) -> Self {
        Self::Integer(number.try_into().unwrap_or(i64::MAX))
    }

    /// Empty unless the value is a text.
    pub fn bytes(&self) -> Bytes {
        if let Self::Text(bytes) = self { bytes.clone() } else { Bytes::new() }
    }

    pub fn string(&self) -> String {
        String::from_utf8_lossy(&self.bytes()).into()
    }

    pub fn as_integer(&self) -> Option<i64> {
        if let &Self::Integer(number) = self { Some(number) } else { None }
    }
}

impl IntoLua for &Value {
    fn into_lua(self, lua: &Lua) -> mlua::Result<mlua::Value> {
        Ok(match self {
            Value::Nil => mlua::Value::Nil,
            Value::Boolean(value) => mlua::Value::Boolean(*value),
            Value::Integer(number) => mlua::Value::Integer(*number),
            Value::Float(number) => mlua::Value::Number(*number),
            Value::Text(bytes) => mlua::Value::String(lua.create_string(bytes)?),
        })
    }
}
