//! The `expertway` command.

fn main() -> std::process::ExitCode {
    expertway_cli::main(std::env::args_os(), None, expertway::HubOptions::new()).into()
}
