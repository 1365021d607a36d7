//! The files in `deploy/`.

#[test]
fn systemd_unit_has_no_start_limit() {
    let (unit_section, service_section) = include_str!("../../../deploy/haip.service").split_once("[Service]").unwrap();
    // systemd ignores this key in any other section.
    assert!(unit_section.lines().any(|line| line == "StartLimitIntervalSec=0"));
    assert!(service_section.lines().any(|line| line == "Restart=on-failure"));
}

#[test]
fn dockerfile_builds_with_the_required_rust_version() {
    let image = concat!("FROM rust:", env!("CARGO_PKG_RUST_VERSION"), "-");
    assert!(include_str!("../../../deploy/Dockerfile").contains(image));
}
