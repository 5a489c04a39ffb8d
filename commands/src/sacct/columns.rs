//! The format list of the accounting commands, such as `jobid,state%-20`, and two ways to print a row.

use std::io;

use muster_client::console::Exit;

use super::fields::Field;
use crate::options::{self, Opt};
use crate::table::{MOST_COLUMNS, MOST_WIDTH, Overflow, Page, TooLarge, Value};
use crate::views::set;

pub const DEFAULT: &str = "JobID,JobName,Partition,Account,AllocCPUS,State,ExitCode";
pub const BRIEF: &str = "JobID,State,ExitCode";
pub const LONG: &str = "JobID,JobIDRaw,JobName,Partition,MaxVMSize,MaxVMSizeNode,MaxVMSizeTask,\
    AveVMSize,MaxRSS,MaxRSSNode,MaxRSSTask,AveRSS,MaxPages,MaxPagesNode,MaxPagesTask,AvePages,\
    MinCPU,MinCPUNode,MinCPUTask,AveCPU,NTasks,AllocCPUS,Elapsed,State,ExitCode,AveCPUFreq,\
    ReqCPUFreqMin,ReqCPUFreqMax,ReqCPUFreqGov,ReqMem,ConsumedEnergy,MaxDiskRead,MaxDiskReadNode,\
    MaxDiskReadTask,AveDiskRead,MaxDiskWrite,MaxDiskWriteNode,MaxDiskWriteTask,AveDiskWrite,\
    ReqTRES,AllocTRES,TRESUsageInAve,TRESUsageInMax,TRESUsageInMaxNode,TRESUsageInMaxTask,\
    TRESUsageInMin,TRESUsageInMinNode,TRESUsageInMinTask,TRESUsageInTot,TRESUsageOutMax,\
    TRESUsageOutMaxNode,TRESUsageOutMaxTask,TRESUsageOutAve,TRESUsageOutTot";

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Mode {
    #[default]
    Aligned,
    /// `--parsable`: a delimiter after each field.
    Terminated,
    /// `--parsable2`: a delimiter between fields.
    Separated,
}

impl Mode {
    /// What follows a cell.
    pub fn after(self, delimiter: &str, is_last: bool) -> &str {
        match self {
            Self::Aligned => " ",
            Self::Separated if is_last => "",
            Self::Separated | Self::Terminated => delimiter,
        }
    }
}

/// The options that choose the fields and the look of the rows.
#[derive(Default)]
pub struct Look {
    /// Each list of `--format`.
    pub formats: Vec<String>,
    pub mode: Mode,
    pub no_header: bool,
}

impl Look {
    pub fn options<S: AsMut<Self>>() -> [Opt<S>; 5] {
        let format = |s: &mut S, v: options::Value| {
            s.as_mut().formats.push(v.text().into());
            Ok(())
        };
        [
            Opt::<S>::value("format", "FIELDS")
                .short('o')
                .does("Fields, each as NAME[%[-]WIDTH]", format),
            Opt::<S>::value("fields", "FIELDS").short('o').does("", format),
            Opt::<S>::flag("noheader")
                .short('n')
                .does("Leave out the headings", |s, _| set(&mut s.as_mut().no_header, true)),
            Opt::<S>::flag("parsable")
                .short('p')
                .does("A | after each field", |s, _| set(&mut s.as_mut().mode, Mode::Terminated)),
            Opt::<S>::flag("parsable2")
                .short('P')
                .does("A | between fields", |s, _| set(&mut s.as_mut().mode, Mode::Separated)),
        ]
    }
}

struct Column<F> {
    field: F,
    heading: String,
    width: usize,
    right: bool,
}

pub struct Columns<F = &'static Field> {
    columns: Vec<Column<F>>,
    mode: Mode,
    delimiter: String,
    /// What becomes of a number that is too wide.
    numbers: Overflow,
}

/// A field, its heading, and its width, which is negative to align it on the left.
pub type Choice<F> = (F, String, i32);

fn invalid(what: &str) -> Exit {
    Exit::error(format_args!("Invalid field requested: \"{what}\""))
}

impl Columns {
    pub fn parse(
        list: &str,
        fields: &[&'static Field],
        mode: Mode,
        delimiter: &str,
    ) -> Result<Self, Exit> {
        let columns = Self::read(list, |name| {
            let found = named(fields, name).ok_or_else(|| invalid(name))?;
            Ok(found.iter().map(|&field| (field, field.name.into(), field.width)).collect())
        })?;
        Ok(Self { columns, mode, delimiter: delimiter.into(), numbers: Overflow::Mark })
    }
}

impl<F: Copy> Columns<F> {
    pub fn has(&self, name: &str) -> bool {
        self.columns.iter().any(|column| column.heading == name)
    }

    /// For a command that has fields of its own.
    pub fn choose(
        list: &str,
        mode: Mode,
        find: impl Fn(&str) -> Result<Choice<F>, Exit>,
    ) -> Result<Self, Exit> {
        let columns = Self::read(list, |name| Ok(vec![find(name)?]))?;
        Ok(Self { columns, mode, delimiter: "|".into(), numbers: Overflow::Spill })
    }

    fn read(
        list: &str,
        find: impl Fn(&str) -> Result<Vec<Choice<F>>, Exit>,
    ) -> Result<Vec<Column<F>>, Exit> {
        let mut columns = Vec::new();
        for entry in list.split(',').map(str::trim).filter(|entry| !entry.is_empty()) {
            let (name, width) = entry.split_once('%').unwrap_or((entry, ""));
            let width = (!width.is_empty()).then(|| width.parse::<i64>()).transpose();
            let width = width.map_err(|_| invalid(entry))?;
            for (field, heading, usual) in find(name)? {
                let width = width.unwrap_or(usual.into());
                if width.unsigned_abs() > MOST_WIDTH as u64 {
                    return Err(Exit::error(TooLarge::Width));
                }
                let (width, right) = (width.unsigned_abs() as usize, width > 0);
                columns.push(Column { field, heading, width, right });
            }
            if columns.len() > MOST_COLUMNS {
                return Err(Exit::error(TooLarge::Columns));
            }
        }
        Ok(columns)
    }

    pub fn headings(&self, page: &mut Page) -> io::Result<()> {
        self.line(page, |column| (column.heading.clone().into(), Overflow::Cut))?;
        if self.mode == Mode::Aligned {
            self.line(page, |column| ("-".repeat(column.width).into(), Overflow::Cut))?;
        }
        Ok(())
    }

    pub fn row<'a>(&self, page: &mut Page, value: impl Fn(F) -> Value<'a>) -> io::Result<()> {
        self.line(page, |column| match value(column.field) {
            value @ Value::Padded(_) => (value, Overflow::Spill),
            value @ Value::Time(_) => (value, Overflow::Cut),
            value @ Value::Number(_) => (value, self.numbers),
            value => (value, Overflow::Mark),
        })
    }

    fn line<'a>(
        &self,
        page: &mut Page,
        cell: impl Fn(&Column<F>) -> (Value<'a>, Overflow),
    ) -> io::Result<()> {
        for (column, count) in self.columns.iter().zip(1..) {
            let (value, overflow) = cell(column);
            match self.mode {
                Mode::Aligned => page.cell(&value, column.width, column.right, overflow)?,
                _ => page.delimited(&value, &self.delimiter)?,
            }
            page.literal(self.mode.after(&self.delimiter, count == self.columns.len()))?;
        }
        page.literal("\n")
    }
}

/// All fields, or the first whose name begins so.
fn named<'a>(fields: &'a [&'static Field], start: &str) -> Option<&'a [&'static Field]> {
    let begins =
        |name: &str| name.get(..start.len()).is_some_and(|n| n.eq_ignore_ascii_case(start));
    match start {
        "" => None,
        _ if begins("ALL") => Some(fields),
        _ => fields.iter().find(|field| begins(field.name)).map(std::slice::from_ref),
    }
}

/// What `--helpformat` prints.
pub fn names(fields: &[&Field]) -> String {
    let line = |fields: &[&Field]| {
        let names: Vec<_> = fields.iter().map(|field| format!("{:19}", field.name)).collect();
        names.join(" ") + "\n"
    };
    fields.chunks(4).map(line).collect()
}
