//! `--help` and `--usage`, written from a command's table.

use super::{Action, Argument, Command, Opt};

const WIDTH: usize = 100;
const HELP_COLUMN: usize = 34;

impl<S> Command<S> {
    pub fn help(&self) -> String {
        let mut text = format!("{}\n\n{}\n\nOptions:\n", self.usage_line(), self.summary);
        for option in self.described() {
            let letter = option.short.map(|letter| format!("-{letter},")).unwrap_or_default();
            let names = format!("  {letter:3} {}", option.spelling());
            text += &wrap(format!("{names:HELP_COLUMN$}"), option.help.split(' '), HELP_COLUMN);
        }
        text + &self.the_rest()
    }

    /// The options that do nothing.
    pub(super) fn the_rest(&self) -> String {
        self.listing("Accepted with a warning, to no effect:", |it| matches!(it, Action::Ignored))
            + &self.listing("Not supported yet:", |it| matches!(it, Action::Unsupported))
    }

    pub fn usage(&self) -> String {
        let options = self.described().map(|option| format!("[{}]", option.spelling()));
        let start = format!("Usage: {}", self.name);
        let indent = start.len();
        wrap(start, options.chain(self.operands.split_whitespace().map(String::from)), indent)
    }

    fn usage_line(&self) -> String {
        format!("Usage: {} [OPTIONS...] {}", self.name, self.operands).trim_end().into()
    }

    pub(super) fn described(&self) -> impl Iterator<Item = &Opt<S>> {
        self.options.iter().filter(|option| !option.help.is_empty())
    }

    fn listing(&self, heading: &str, select: fn(&Action<S>) -> bool) -> String {
        let selected = self.options.iter().filter(|option| select(&option.action));
        let mut names: Vec<_> = selected.map(|option| format!("--{}", option.long)).collect();
        names.sort();
        if names.is_empty() {
            String::new()
        } else {
            format!("\n{heading}\n{}", wrap(" ".into(), names, 1))
        }
    }
}

impl<S> Opt<S> {
    /// `--time=TIME`.
    pub fn spelling(&self) -> String {
        match self.argument {
            Argument::None => format!("--{}", self.long),
            Argument::Required(placeholder) => format!("--{}={placeholder}", self.long),
            Argument::Optional(placeholder) => format!("--{}[={placeholder}]", self.long),
        }
    }
}

/// Continues `line` with `words`, each after a space, in as many lines as they need.
fn wrap(
    mut line: String,
    words: impl IntoIterator<Item = impl AsRef<str>>,
    indent: usize,
) -> String {
    let mut text = String::new();
    for word in words {
        if line.len() + 1 + word.as_ref().len() > WIDTH {
            text += &(std::mem::replace(&mut line, " ".repeat(indent)) + "\n");
        }
        line.extend([" ", word.as_ref()]);
    }
    text + &line + "\n"
}
