//! Parses the format list of the accounting commands, such as `jobid,state%-20`, and prints aligned
//! or delimited rows.

use std::io;

use muster_client::console::Exit;

use super::fields::AccountingField;
use crate::options::{self, Opt, set};
use crate::table::{
    CellOverflow, CellValue, FormatTooLarge, MOST_COLUMNS, MOST_WIDTH, TableWriter,
};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum DelimiterMode {
    #[default]
    Aligned,
    /// `--parsable`: a delimiter after each field.
    Terminated,
    /// `--parsable2`: a delimiter between fields.
    Separated,
}

impl DelimiterMode {
    /// The text that follows a cell.
    pub fn after(self, delimiter: &str, is_last: bool) -> &str {
        match self {
            Self::Aligned => " ",
            Self::Separated if is_last => "",
            Self::Separated | Self::Terminated => delimiter,
        }
    }
}

/// The options that choose the fields, the delimiters and the headings.
#[derive(Default)]
pub struct ColumnOptions {
    /// The argument of each `--format`.
    pub formats: Vec<String>,
    pub mode: DelimiterMode,
    pub no_header: bool,
}

impl ColumnOptions {
    pub fn options<S: AsMut<Self>>() -> [Opt<S>; 5] {
        let format = |s: &mut S, v: options::OptionValue| {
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
            Opt::<S>::flag("parsable").short('p').does("A | after each field", |s, _| {
                set(&mut s.as_mut().mode, DelimiterMode::Terminated)
            }),
            Opt::<S>::flag("parsable2").short('P').does("A | between fields", |s, _| {
                set(&mut s.as_mut().mode, DelimiterMode::Separated)
            }),
        ]
    }
}

struct AccountingColumn<F> {
    field: F,
    heading: String,
    width: usize,
    right: bool,
}

/// The columns that a format list chose. Make them with `parse` or `choose`, then call `headings`
/// once and `row` for each row.
pub struct AccountingColumns<F = &'static AccountingField> {
    columns: Vec<AccountingColumn<F>>,
    mode: DelimiterMode,
    delimiter: String,
    /// What happens to a number that is too wide.
    numbers: CellOverflow,
}

/// A field, its heading, and its width, which is negative to align it on the left.
pub type ColumnChoice<F> = (F, String, i32);

fn invalid(what: &str) -> Exit {
    Exit::error(format_args!("Invalid field requested: \"{what}\""))
}

impl AccountingColumns {
    pub fn parse(
        list: &str,
        fields: &[&'static AccountingField],
        mode: DelimiterMode,
        delimiter: &str,
    ) -> Result<Self, Exit> {
        let columns = Self::read(list, |name| {
            let found = named(fields, name).ok_or_else(|| invalid(name))?;
            Ok(found.iter().map(|&field| (field, field.name.into(), field.width)).collect())
        })?;
        Ok(Self { columns, mode, delimiter: delimiter.into(), numbers: CellOverflow::Mark })
    }
}

impl<F: Copy> AccountingColumns<F> {
    pub fn has(&self, name: &str) -> bool {
        self.columns.iter().any(|column| column.heading == name)
    }

    /// Parses a format list for a command with fields of its own, which `find` looks up.
    pub fn choose(
        list: &str,
        mode: DelimiterMode,
        find: impl Fn(&str) -> Result<ColumnChoice<F>, Exit>,
    ) -> Result<Self, Exit> {
        let columns = Self::read(list, |name| Ok(vec![find(name)?]))?;
        Ok(Self { columns, mode, delimiter: "|".into(), numbers: CellOverflow::Spill })
    }

    fn read(
        list: &str,
        find: impl Fn(&str) -> Result<Vec<ColumnChoice<F>>, Exit>,
    ) -> Result<Vec<AccountingColumn<F>>, Exit> {
        let mut columns = Vec::new();
        for entry in list.split(',').map(str::trim).filter(|entry| !entry.is_empty()) {
            let (name, width) = entry.split_once('%').unwrap_or((entry, ""));
            let width = (!width.is_empty()).then(|| width.parse::<i64>()).transpose();
            let width = width.map_err(|_| invalid(entry))?;
            for (field, heading, usual) in find(name)? {
                let width = width.unwrap_or(usual.into());
                if width.unsigned_abs() > MOST_WIDTH as u64 {
                    return Err(Exit::error(FormatTooLarge::Width));
                }
                let right = width > 0;
                let width = width.unsigned_abs() as usize;
                columns.push(AccountingColumn { field, heading, width, right });
            }
            if columns.len() > MOST_COLUMNS {
                return Err(Exit::error(FormatTooLarge::Columns));
            }
        }
        Ok(columns)
    }

    pub fn headings(&self, page: &mut TableWriter) -> io::Result<()> {
        self.line(page, |column| (column.heading.clone().into(), CellOverflow::Cut))?;
        if self.mode == DelimiterMode::Aligned {
            self.line(page, |column| ("-".repeat(column.width).into(), CellOverflow::Cut))?;
        }
        Ok(())
    }

    pub fn row<'a>(
        &self,
        page: &mut TableWriter,
        value: impl Fn(F) -> CellValue<'a>,
    ) -> io::Result<()> {
        self.line(page, |column| match value(column.field) {
            value @ CellValue::Padded(_) => (value, CellOverflow::Spill),
            value @ CellValue::Time(_) => (value, CellOverflow::Cut),
            value @ CellValue::Number(_) => (value, self.numbers),
            value => (value, CellOverflow::Mark),
        })
    }

    fn line<'a>(
        &self,
        page: &mut TableWriter,
        cell: impl Fn(&AccountingColumn<F>) -> (CellValue<'a>, CellOverflow),
    ) -> io::Result<()> {
        for (column, count) in self.columns.iter().zip(1..) {
            let (value, overflow) = cell(column);
            match self.mode {
                DelimiterMode::Aligned => {
                    page.cell(&value, column.width, column.right, overflow)?
                }
                _ => page.delimited(&value, &self.delimiter)?,
            }
            page.literal(self.mode.after(&self.delimiter, count == self.columns.len()))?;
        }
        page.literal("\n")
    }
}

/// Gives all fields for `ALL`, or else the first field whose name begins with `start`.
fn named<'a>(
    fields: &'a [&'static AccountingField],
    start: &str,
) -> Option<&'a [&'static AccountingField]> {
    let begins =
        |name: &str| name.get(..start.len()).is_some_and(|n| n.eq_ignore_ascii_case(start));
    match start {
        "" => None,
        _ if begins("ALL") => Some(fields),
        _ => fields.iter().find(|field| begins(field.name)).map(std::slice::from_ref),
    }
}

/// What `--helpformat` prints.
pub fn names(fields: &[&AccountingField]) -> String {
    let line = |fields: &[&AccountingField]| {
        let names: Vec<_> = fields.iter().map(|field| format!("{:19}", field.name)).collect();
        names.join(" ") + "\n"
    };
    fields.chunks(4).map(line).collect()
}
