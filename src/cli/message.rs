//! Error messages as one line.

/// clap's message and tips, without its usage text.
pub(super) fn describe_usage_error(error: &clap::Error) -> String {
    let text = error.to_string();
    let lines =
        text.lines().take_while(|line| !line.starts_with("Usage:") && !line.starts_with("For more information"));
    join_lines(lines.collect::<Vec<_>>().join("\n").trim_start_matches("error: "))
}

pub(super) fn join_lines(text: &str) -> String {
    text.lines().map(str::trim).filter(|line| !line.is_empty()).collect::<Vec<_>>().join(" ")
}
