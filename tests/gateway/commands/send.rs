use super::*;
use crate::client::TestProxy;
use haip_gateway::testkit::Direction;
use rand::{Rng, SeedableRng};
use std::path::Path;

fn send(gateway: &Gateway, directory: &Path, more: &[&str]) -> RunningCommand {
    RunningCommand::start(
        build_client_command(gateway, &["send", "--audio", "in.wav"]).args(more).current_dir(directory),
    )
}

fn list_files(directory: &Path) -> Vec<String> {
    let mut names: Vec<_> =
        directory.read_dir().unwrap().map(|f| f.unwrap().file_name().into_string().unwrap()).collect();
    names.sort();
    names
}

#[tokio::test]
async fn recording_is_echoed_unchanged_across_a_kill() {
    let (mut gateway, directory) = (Gateway::start(&[]).await, tempfile::tempdir().unwrap());
    let mut audio = vec![0; 3_000_001];
    rand::rngs::SmallRng::seed_from_u64(1).fill_bytes(&mut audio);
    std::fs::write(directory.path().join("in.wav"), &audio).unwrap();
    // Half of the recording is delivered, so the kill happens during the upload.
    let (proxy, mut chunks) = (TestProxy::start(&gateway).await, 0);
    proxy.drop_frames(move |direction, text| {
        chunks += usize::from(direction == Direction::Up && text.contains("bin_len"));
        direction == Direction::Up && chunks > 23
    });
    let mut sending =
        send(&gateway, directory.path(), &["--out", "out.wav", "--url", &format!("ws://{}", proxy.address)]);
    let size = |name: &String| directory.path().join(name).metadata().unwrap().len();
    let has_begun =
        async || list_files(directory.path()).iter().find(|name| name.ends_with(".part") && size(name) > 0).map(drop);
    wait_until(|| "audio to come back".into(), has_begun).await;
    gateway.kill().await;
    sending.wait_for_output("err", "[reconnecting").await;
    assert!(!directory.path().join("out.wav").exists());
    proxy.drop_frames(|_, _| false);
    gateway.restart().await;
    sending.wait_for_exit(0).await;
    assert!(std::fs::read(directory.path().join("out.wav")).unwrap() == audio);
    assert_eq!(list_files(directory.path()), ["in.wav", "out.wav"]);
}

#[tokio::test]
async fn a_failed_send_modifies_no_file() {
    let (gateway, directory) = (Gateway::start(&[]).await, tempfile::tempdir().unwrap());
    let directory = directory.path();
    send(&gateway, directory, &["--out", "out.wav"]).expect_failure("cannot read in.wav").await;
    std::fs::write(directory.join("in.wav"), "").unwrap();
    send(&gateway, directory, &["--out", "out.wav"]).expect_failure("it is empty").await;
    std::fs::write(directory.join("in.wav"), "new").unwrap();
    std::fs::write(directory.join("out.wav"), "old").unwrap();
    std::os::unix::fs::symlink("in.wav", directory.join("link.wav")).unwrap();
    send(&gateway, directory, &["--out", "link.wav"]).expect_failure("the recording itself").await;
    send(&gateway, directory, &["--out", "absent/out.wav"]).expect_failure("cannot write absent/out.wav").await;

    let mut unanswered = send(&gateway, directory, &["--out", "out.wav", "--agent", "absent", "--timeout", "200ms"]);
    unanswered.wait_for_exit(1).await;
    assert!(unanswered.read("err").contains("nothing came from the agent"));
    let mut interrupted = send(&gateway, directory, &["--out", "out.wav", "--agent", "absent"]);
    interrupted.wait_for_output("err", "not connected").await;
    interrupted.interrupt().await;
    interrupted.wait_for_exit(130).await;

    assert_eq!(list_files(directory), ["in.wav", "link.wav", "out.wav"]);
    assert_eq!(
        ["in.wav", "out.wav"].map(|name| std::fs::read_to_string(directory.join(name)).unwrap()),
        ["new", "old"]
    );
}
