//! The rows of a long listing, printed as they arrive and sorted at the end. A row's line and keys take
//! a twentieth of the memory of the record that they come from.

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;

use super::{CellValue, SortOrder, TableLayout, TableWriter, TimeStyle};

/// Orders the rows that tie on every key. Rows that tie on this too keep their order.
pub type RowRank = (u64, u32);

#[derive(Default)]
pub struct SortedLines {
    text: Vec<u8>,
    lines: Vec<(RowRank, Range<usize>)>,
    keys: Vec<KeyColumn>,
}

/// One sort key's value in each row. Each distinct value is kept once, under a number.
#[derive(Default)]
struct KeyColumn {
    numbers: BTreeMap<CellValue<'static>, u32>,
    rows: Vec<u32>,
}

impl SortedLines {
    /// Adds a row. `layout` and `order` must be the same for every row.
    pub fn add<'v, G>(
        &mut self,
        (layout, order): (&TableLayout<G>, &SortOrder<G>),
        (style, now_ms): (&TimeStyle, i64),
        rank: RowRank,
        value: impl Fn(&'static G) -> CellValue<'v>,
    ) {
        self.keys.resize_with(order.keys.len(), KeyColumn::default);
        for (column, key) in self.keys.iter_mut().zip(&order.keys) {
            column.push(value(&key.field.get));
        }
        let start = self.text.len();
        let mut writer = TableWriter::new(&mut self.text, style, now_ms);
        writer.row(layout, value).expect("a write to memory does not fail");
        self.lines.push((rank, start..self.text.len()));
    }

    pub fn write<G>(self, order: &SortOrder<G>, page: &mut TableWriter) -> io::Result<()> {
        let columns = self.keys.into_iter().zip(&order.keys);
        let columns = Vec::from_iter(columns.map(|(column, key)| column.places(key.descending)));
        let keys_of = |row: usize| columns.iter().map(move |places| places[row]);
        let rank_of = |row: usize| self.lines[row].0;
        let mut rows = Vec::from_iter(0..self.lines.len());
        rows.sort_by(|&a, &b| keys_of(a).cmp(keys_of(b)).then(rank_of(a).cmp(&rank_of(b))));
        rows.into_iter().try_for_each(|row| page.printed(&self.text[self.lines[row].1.clone()]))
    }
}

impl KeyColumn {
    fn push(&mut self, value: CellValue) {
        let known: &BTreeMap<CellValue, u32> = &self.numbers;
        let number = known.get(&value).copied().unwrap_or_else(|| {
            let next = self.numbers.len() as u32;
            self.numbers.insert(value.into_owned(), next);
            next
        });
        self.rows.push(number);
    }

    /// For each row, the place of its value among the distinct values.
    fn places(mut self, is_descending: bool) -> Vec<u32> {
        let mut places = vec![0; self.numbers.len()];
        for (place, number) in (0..).zip(self.numbers.into_values()) {
            places[number as usize] = if is_descending { u32::MAX - place } else { place };
        }
        self.rows.iter_mut().for_each(|row| *row = places[*row as usize]);
        self.rows
    }
}
