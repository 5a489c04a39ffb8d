//! The sort lists of `squeue` and `sinfo`, such as `P,t,-p`.

use std::cmp::Reverse;

use super::{Field, Value, by_letter};

pub struct Order<G: 'static> {
    keys: Vec<Key<G>>,
    /// The letters that are no field.
    pub unknown: Vec<char>,
}

pub struct Key<G: 'static> {
    pub field: &'static Field<G>,
    descending: bool,
    /// Whether `#` asks for the order of the configuration.
    pub as_configured: bool,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Directed<'a> {
    Up(Value<'a>),
    Down(Reverse<Value<'a>>),
}

impl<G> Order<G> {
    /// Each letter is a key, with or without commas between.
    pub fn parse(list: &str, fields: &'static [Field<G>]) -> Self {
        let mut order = Self { keys: Vec::new(), unknown: Vec::new() };
        let (mut descending, mut as_configured) = (false, false);
        // All rows are of one cluster, so that key decides nothing.
        for letter in list.replace("cluster", ",").chars() {
            match letter {
                '+' | '-' => descending = letter == '-',
                '#' => as_configured = true,
                ',' => (descending, as_configured) = (false, false),
                _ => {
                    match by_letter(fields, letter) {
                        Some(field) => order.push(Key { field, descending, as_configured }),
                        None => order.unknown.push(letter),
                    }
                    (descending, as_configured) = (false, false);
                }
            }
        }
        order
    }

    /// A repeated key decides nothing, so there are never more keys than fields.
    fn push(&mut self, key: Key<G>) {
        if self.keys.iter().all(|known| known.field.letter != key.field.letter) {
            self.keys.push(key);
        }
    }

    /// Rows that tie keep their order.
    pub fn sort<'a, R>(&self, rows: &mut [R], value: impl Fn(&Key<G>, &R) -> Value<'a>) {
        rows.sort_by_cached_key(|row| {
            let directed = self.keys.iter().map(|key| match value(key, row) {
                value if key.descending => Directed::Down(Reverse(value)),
                value => Directed::Up(value),
            });
            directed.collect::<Vec<_>>()
        });
    }
}
