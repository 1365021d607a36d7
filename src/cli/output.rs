//! Prints an agent's output: with control characters escaped on a terminal, and unchanged into a pipe.

use anyhow::{Result, anyhow};
use indicatif::ProgressBar;
use std::borrow::Cow;
use std::fmt::Display;
use std::io::{self, IsTerminal, Write};
use std::process::ExitCode;

/// What a shell reports for a command that Ctrl-C has ended.
pub(super) const EXIT_INTERRUPTED: u8 = 130;

pub(super) struct OutputWriter {
    pub is_terminal: bool,
    is_mid_line: bool,
    /// Status lines are printed above it.
    pub progress_bar: ProgressBar,
}

impl OutputWriter {
    pub fn new() -> Self {
        Self { is_terminal: io::stdout().is_terminal(), is_mid_line: false, progress_bar: ProgressBar::hidden() }
    }

    pub fn write_text(&mut self, text: &str) -> io::Result<()> {
        let text = if self.is_terminal { escape_control_characters(text) } else { text.into() };
        if text.is_empty() {
            return Ok(());
        }
        self.is_mid_line = !text.ends_with('\n');
        let mut stdout = io::stdout().lock();
        self.progress_bar.suspend(|| stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush()))
    }

    /// On a terminal, moves to the start of a line.
    pub fn end_line(&mut self) -> io::Result<()> {
        if self.is_terminal && self.is_mid_line { self.write_text("\n") } else { Ok(()) }
    }

    /// The terminal has echoed the user's Enter.
    pub fn record_enter(&mut self) {
        self.is_mid_line = false;
    }

    /// Prints a status line to standard error.
    pub fn write_status(&mut self, note: impl Display) -> io::Result<()> {
        self.end_line()?;
        self.progress_bar.suspend(|| writeln!(io::stderr(), "[{}]", escape_control_characters(&note.to_string())))
    }

    /// Ends the output, and escapes the error in `result`, which can quote an agent.
    pub fn finish_output(&mut self, result: Result<ExitCode>) -> Result<ExitCode> {
        self.progress_bar.finish_and_clear();
        _ = self.end_line();
        result.or_else(|error| match error.downcast_ref::<io::Error>().map(io::Error::kind) {
            // The reader, such as `head`, has closed the pipe.
            Some(io::ErrorKind::BrokenPipe) => Ok(ExitCode::SUCCESS),
            _ => Err(anyhow!("{}", escape_control_characters(&format!("{error:#}")))),
        })
    }
}

/// Replaces the characters that a terminal would interpret with their JSON escapes.
fn escape_control_characters(text: &str) -> Cow<'_, str> {
    let needs_escape = |character: char| character.is_control() && !matches!(character, '\n' | '\t');
    if !text.contains(needs_escape) {
        return text.into();
    }
    let escape_character = |character: char| match character {
        '\r' => String::new(),
        _ if needs_escape(character) => format!("\\u{:04x}", u32::from(character)),
        _ => character.into(),
    };
    text.chars().map(escape_character).collect()
}
