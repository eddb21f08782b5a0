//! Lays text out for a terminal. Whatever comes from the cluster goes through here, and stays text.

use std::fmt::Write;

use anstyle::{AnsiColor, Style};
use tracer_core::model::report::Status;
pub use tracer_core::model::text::printable;

const WIDTH: usize = 80;
const INDENT: &str = "            ";

pub fn coloured(colour: AnsiColor) -> Style {
    colour.on_default().bold()
}

pub fn status_style(status: Status) -> Style {
    coloured(match status {
        Status::Broken => AnsiColor::Red,
        Status::Degraded | Status::Unknown => AnsiColor::Yellow,
        Status::Healthy => AnsiColor::Green,
    })
}

#[derive(Default)]
pub struct Page(String);

impl Page {
    /// A styled word, then text that wraps beside it.
    pub fn headed(&mut self, style: Style, word: &str, text: &str) {
        let head = format!("{:<11} ", printable(word));
        self.wrap(style, &head, text, INDENT);
    }

    /// A table's row, whose last cell wraps within its column.
    pub fn row(&mut self, cells: &str, last: &str) {
        let cells = printable(cells);
        self.wrap(Style::new(), &cells, last, &" ".repeat(cells.chars().count()));
    }

    fn wrap(&mut self, style: Style, head: &str, text: &str, indent: &str) {
        let lead = " ".repeat(head.chars().count());
        let options = textwrap::Options::new(WIDTH).initial_indent(&lead).subsequent_indent(indent);
        let options =
            options.break_words(false).word_splitter(textwrap::WordSplitter::NoHyphenation);
        let body = textwrap::fill(&printable(text), options);
        let _ = writeln!(self.0, "{style}{head}{style:#}{}", body.trim_start());
    }

    pub fn labelled(&mut self, label: &str, text: &str) {
        self.headed(Style::new().dimmed(), &format!("  {label}"), text);
    }

    /// Never wrapped, so that a command can be copied and a table keeps its columns.
    pub fn line(&mut self, text: &str) {
        let _ = writeln!(self.0, "{}", printable(text).trim_end());
    }

    /// Never wrapped, so that `tail -1` gives all of it.
    pub fn last_line(&mut self, style: Style, word: &str, text: &str) {
        let _ = writeln!(self.0, "{style}{}{style:#}  {}", printable(word), printable(text));
    }

    pub fn gap(&mut self) {
        if !self.0.is_empty() && !self.0.ends_with("\n\n") {
            self.0.push('\n');
        }
    }

    pub fn finish(self) -> String {
        self.0
    }
}
