//! `haip chat`, `send`, `run` and `tail`, as a user runs them.

mod chat;
mod run;
mod send;

use crate::client::with_timeout;
use crate::support::*;
use std::process::Stdio;
use tokio::io::AsyncWriteExt;
use tokio::process::{Child, Command};

/// A command whose output can be read while it runs.
pub struct RunningCommand {
    child: Child,
    directory: tempfile::TempDir,
}

/// `haip` with these arguments, which finds the gateway through its data directory.
pub fn build_client_command(gateway: &Gateway, arguments: &[&str]) -> Command {
    let mut command = haip_command();
    command.args(arguments).env("HAIP_DATA_DIR", gateway.data_dir());
    command
}

impl RunningCommand {
    pub fn start(command: &mut Command) -> Self {
        let directory = tempfile::tempdir().unwrap();
        let file = |name| std::fs::File::create(directory.path().join(name)).unwrap();
        let child = command.stdin(Stdio::piped()).stdout(file("out")).stderr(file("err")).kill_on_drop(true).spawn();
        Self { child: child.unwrap(), directory }
    }

    /// Its `out` or `err` so far.
    pub fn read(&self, stream: &str) -> String {
        String::from_utf8_lossy(&std::fs::read(self.directory.path().join(stream)).unwrap()).into()
    }

    pub async fn wait_for_output(&self, stream: &str, text: &str) {
        let what = || format!("{text:?} in {:?} and {:?}", self.read("out"), self.read("err"));
        wait_until(what, async || self.read(stream).contains(text).then_some(())).await;
    }

    pub async fn write_stdin(&mut self, text: impl AsRef<[u8]>) {
        self.child.stdin.as_mut().unwrap().write_all(text.as_ref()).await.unwrap();
    }

    async fn interrupt(&self) {
        let kill = format!("kill -INT {}", self.child.id().unwrap());
        assert!(Command::new("sh").args(["-c", &kill]).status().await.unwrap().success());
    }

    /// Ends its input, and returns its output once it has exited with `code`.
    pub async fn wait_for_exit(&mut self, code: i32) -> String {
        assert_eq!(with_timeout(self.child.wait()).await.unwrap().code(), Some(code), "{}", self.read("err"));
        self.read("out")
    }

    /// It fails with one line that names `cause`.
    async fn expect_failure(mut self, cause: &str) {
        self.wait_for_exit(1).await;
        let errors = self.read("err");
        assert!(errors.lines().count() == 1 && errors.contains(cause), "{errors}");
    }
}
