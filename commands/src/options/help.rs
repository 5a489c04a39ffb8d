//! Writes `--help` and `--usage` from a command's table of options.

use super::{CommandSyntax, Opt, OptionAction, OptionArgument};

const WIDTH: usize = 100;
const HELP_COLUMN: usize = 34;

impl<S> CommandSyntax<S> {
    pub fn help(&self) -> String {
        let mut text = format!("{}\n\n{}\n\nOptions:\n", self.usage_line(), self.summary);
        for option in self.described() {
            let letter = option.short.map(|letter| format!("-{letter},")).unwrap_or_default();
            let names = format!("  {letter:3} {}", option.spelling());
            text += &wrap(format!("{names:HELP_COLUMN$}"), option.help.split(' '), HELP_COLUMN);
        }
        text + &self.inactive_options()
    }

    /// Lists the options that are ignored or not supported.
    pub(super) fn inactive_options(&self) -> String {
        self.listing("Accepted with a warning, to no effect:", |action| {
            matches!(action, OptionAction::Ignored)
        }) + &self.listing("Not supported:", |action| matches!(action, OptionAction::Unsupported))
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

    fn listing(&self, heading: &str, select: fn(&OptionAction<S>) -> bool) -> String {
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
    /// The option as help shows it, such as `--time=TIME`.
    pub fn spelling(&self) -> String {
        match self.argument {
            OptionArgument::None => format!("--{}", self.long),
            OptionArgument::Required(placeholder) => format!("--{}={placeholder}", self.long),
            OptionArgument::Optional(placeholder) => format!("--{}[={placeholder}]", self.long),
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
