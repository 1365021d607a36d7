//! The `haip` command.

fn main() -> std::process::ExitCode {
    haip_gateway::internal::run_cli()
}
