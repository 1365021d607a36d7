//! `haip config`: the settings that `haip serve` would run with, as a file that it can load.

use super::config::{TABLES, read, with_file_defaults};
use super::flags::Args;
use anyhow::{Context, Result};
use clap::{Arg, ArgAction, ArgMatches};
use std::io::Write;
use std::process::ExitCode;
use toml::{Table, Value};

pub(super) fn run(args: &Args, command: clap::Command) -> Result<ExitCode> {
    args.build_settings()?;
    args.webhook.build_webhook()?;
    args.agents.check(args.config.as_deref())?;
    let command = with_file_defaults(command)?;
    let matches = command.clone().try_get_matches()?;
    let (name, matches) = matches.subcommand().context("no command")?;
    let flags = command.find_subcommand(name).into_iter().flat_map(clap::Command::get_arguments);
    let mut table: Table = flags.filter_map(|flag| get_setting(flag, matches)).collect();
    table.insert("data_dir".into(), args.local.directory()?.display().to_string().into());
    table.insert("default_agent".into(), args.default_agent().into());
    if let Some(path) = &args.config {
        table.extend(read::<Table>(path)?.into_iter().filter(|(key, _)| TABLES.contains(&key.as_str())));
    }
    let mut redacted_paths = Vec::new();
    redact_table(&mut table, "", &mut redacted_paths);
    let notes: String = redacted_paths.iter().map(|path| format!("# Not shown: {}\n", path.escape_debug())).collect();
    write!(std::io::stdout(), "{notes}{table}")?;
    Ok(ExitCode::SUCCESS)
}

fn get_setting(flag: &Arg, matches: &ArgMatches) -> Option<(String, Value)> {
    let key = flag.get_long().filter(|long| *long != "config")?.replace('-', "_");
    let mut values = matches.get_raw(flag.get_id().as_str())?.map(|value| infer_value(&value.to_string_lossy()));
    let is_list = matches!(flag.get_action(), ArgAction::Append);
    Some((key, if is_list { Value::Array(values.collect()) } else { values.next()? }))
}

fn infer_value(text: &str) -> Value {
    let number = text.parse::<i64>().ok().filter(|number| number.to_string() == text);
    number.map(Value::Integer).or(text.parse().ok().map(Value::Boolean)).unwrap_or_else(|| text.into())
}

fn redact_table(table: &mut Table, prefix: &str, redacted_paths: &mut Vec<String>) {
    table.retain(|key, value| {
        let (path, is_secret) = (format!("{prefix}{key}"), is_secret(key, value));
        if is_secret {
            redacted_paths.push(path);
        } else {
            redact_value(value, &path, redacted_paths);
        }
        !is_secret
    });
}

fn is_secret(key: &str, value: &Value) -> bool {
    match key {
        "tls_key" | "store_key" => false,
        // Any part of a malformed URL can be the password.
        _ if is_url_key(key) => !value.as_array().map_or(is_url(value), |values| values.iter().all(is_url)),
        // It should name a variable, and the likeliest mistake is the key itself.
        "key_env" => value.as_str().is_none_or(|name| std::env::var_os(name).is_none()),
        _ => ["secret", "password", "token", "key"].iter().any(|word| key.to_lowercase().ends_with(word)),
    }
}

fn is_url_key(key: &str) -> bool {
    key == "store" || key.ends_with("url")
}

fn is_url(value: &Value) -> bool {
    value.as_str().and_then(|text| url::Url::parse(text).ok()).is_some_and(|url| url.has_host())
}

fn redact_value(value: &mut Value, path: &str, redacted_paths: &mut Vec<String>) {
    match value {
        Value::Table(table) => redact_table(table, &format!("{path}."), redacted_paths),
        Value::Array(values) => values.iter_mut().for_each(|value| redact_value(value, path, redacted_paths)),
        Value::String(text) if is_url_key(path) => {
            if let Some(stripped) = strip_credentials(text) {
                *text = stripped;
                redacted_paths.push(format!("the credentials and query in {path}"));
            }
        }
        _ => {}
    }
}

/// The URL without its user, password and query, if it has any. It is edited as text, since a password with an unescaped
/// `/` or `#` makes a URL parse as something else, and must not be shown either.
fn strip_credentials(text: &str) -> Option<String> {
    let (scheme, rest) = text.split_once("://")?;
    let location = rest.rsplit('@').next()?.split('?').next()?;
    (location != rest).then(|| format!("{scheme}://{location}"))
}
