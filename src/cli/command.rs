//! Parsing the command line, and dispatching to a subcommand.

use super::message::{describe_usage_error, join_lines};
use super::{
    bench, chaos, chat, check, completions, config, conversations, flags, record, replay, run, send, serve,
    show_config, tail, token,
};
use anyhow::Result;
use clap::error::ErrorKind;
use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};
use std::process::ExitCode;

/// A gateway that makes chat and voice streams survive reconnects and restarts.
#[derive(Parser)]
#[command(name = "haip", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run the gateway
    Serve(Box<flags::Args>),
    /// Print the settings that `serve` would run with, as TOML without secrets
    Config(Box<flags::Args>),
    /// Print a shell's completion script
    Completions(completions::Args),
    /// Print a signed token
    Token(token::Args),
    /// Put a gateway under load, and check that nothing is lost
    Bench(Box<bench::Args>),
    /// Chat with an agent, interactively or through a pipe
    Chat(chat::Args),
    /// Send a recording to an agent, and save the audio of its answer
    Send(send::Args),
    /// Send one prompt to an agent over REST, and stream the answer
    Run(run::Args),
    /// List, show and delete conversations
    #[command(subcommand)]
    Conversations(conversations::Subcommand),
    /// Follow a conversation's frames
    Tail(tail::Args),
    /// Drop, duplicate and reorder frames between a peer and its server
    Chaos(chaos::Args),
    /// Check a server or a client against the protocol, rule by rule
    Check(check::Args),
    /// Save the frames between a peer and its server, with their timing
    Record(record::Args),
    /// Replay the agent of a recording, as a worker
    Replay(replay::Args),
}

/// Runs the command with the process's arguments.
pub fn main() -> ExitCode {
    match parse_command().and_then(run_command) {
        Ok(code) => code,
        Err(error) => {
            eprintln!("haip: {}", join_lines(&format!("{error:#}")));
            ExitCode::FAILURE
        }
    }
}

fn parse_command() -> Result<Command> {
    let matches = config::with_file_defaults(Cli::command())?.try_get_matches().unwrap_or_else(|error| {
        if !error.use_stderr() || error.kind() == ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand {
            error.exit()
        }
        eprintln!("haip: {}", describe_usage_error(&error));
        std::process::exit(error.exit_code())
    });
    Ok(Cli::from_arg_matches(&matches)?.command)
}

fn run_command(command: Command) -> Result<ExitCode> {
    // On one core a second scheduler thread only adds wake-ups.
    let mut runtime = match std::thread::available_parallelism().map(usize::from) {
        Ok(1) => tokio::runtime::Builder::new_current_thread(),
        _ => tokio::runtime::Builder::new_multi_thread(),
    };
    let runtime = runtime.enable_all().build()?;
    let result = runtime.block_on(async {
        match command {
            Command::Serve(args) => serve::run(*args).await,
            Command::Config(args) => show_config::run(&args, Cli::command()),
            Command::Completions(args) => completions::run(&args, Cli::command()),
            Command::Token(args) => token::run(args),
            Command::Bench(args) => bench::run(*args).await,
            Command::Chat(args) => chat::run(args).await,
            Command::Send(args) => send::run(args).await,
            Command::Run(args) => run::run(args).await,
            Command::Conversations(subcommand) => conversations::run(subcommand).await,
            Command::Tail(args) => tail::run(args).await,
            Command::Chaos(args) => chaos::run(args).await,
            Command::Check(args) => check::run(args).await,
            Command::Record(args) => record::run(args).await,
            Command::Replay(args) => replay::run(args).await,
        }
    });
    // A read of the terminal cannot be cancelled, and must not delay the exit.
    runtime.shutdown_background();
    result
}
