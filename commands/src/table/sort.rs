//! The sort lists of `squeue` and `sinfo`, such as `P,t,-p`.

use std::cmp::Reverse;

use super::{CellValue, FormatField, by_letter};

pub struct SortOrder<G: 'static> {
    pub keys: Vec<SortKey<G>>,
    /// The letters that match no field.
    pub unknown: Vec<char>,
}

pub struct SortKey<G: 'static> {
    pub field: &'static FormatField<G>,
    pub(super) descending: bool,
    /// Whether `#` asks for the order of the configuration.
    pub as_configured: bool,
}

impl<G> SortOrder<G> {
    /// Each letter is a key, with or without commas between.
    pub fn parse(list: &str, fields: &'static [FormatField<G>]) -> Self {
        let mut order = Self { keys: Vec::new(), unknown: Vec::new() };
        let mut descending = false;
        let mut as_configured = false;
        // All rows belong to one cluster, so the key `cluster` is dropped.
        for letter in list.replace("cluster", ",").chars() {
            match letter {
                '+' | '-' => descending = letter == '-',
                '#' => as_configured = true,
                ',' => {
                    descending = false;
                    as_configured = false;
                }
                _ => {
                    match by_letter(fields, letter) {
                        Some(field) => order.push(SortKey { field, descending, as_configured }),
                        None => order.unknown.push(letter),
                    }
                    descending = false;
                    as_configured = false;
                }
            }
        }
        order
    }

    /// Drops a repeated key, which could not change the order. So there are never more keys than
    /// fields.
    fn push(&mut self, key: SortKey<G>) {
        if self.keys.iter().all(|known| known.field.letter != key.field.letter) {
            self.keys.push(key);
        }
    }

    /// Rows that tie keep their order.
    pub fn sort<'a, R>(&self, rows: &mut [R], value: impl Fn(&SortKey<G>, &R) -> CellValue<'a>) {
        // One stable pass for each key, from the last, holds only one value for each row at a time.
        for key in self.keys.iter().rev() {
            match key.descending {
                true => rows.sort_by_cached_key(|row| Reverse(value(key, row))),
                false => rows.sort_by_cached_key(|row| value(key, row)),
            }
        }
    }
}
