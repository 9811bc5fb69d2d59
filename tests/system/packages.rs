//! Tests the .deb and the RPM, which their own tools install into a throwaway view of this host.

use std::path::Path;
use std::process::Command;

use crate::rig::Outcome;

const PACKAGING: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/packaging");

fn programs() -> &'static Path {
    Path::new(env!("CARGO_BIN_EXE_ptsd")).parent().unwrap()
}

/// Packages the programs under test as `/run/package`, and runs `script` as root of an overlay on this host's files.
/// It has no network, and all that it changes is gone afterwards.
fn with_package(kind: &str, script: &str) -> Outcome {
    let scratch = tempfile::tempdir_in("/var/tmp").unwrap();
    let setup = r#"
        mount -t tmpfs scratch "$SCRATCH"; cd "$SCRATCH"; mkdir changes work root built
        glibc=$(getconf GNU_LIBC_VERSION | cut -d' ' -f2)
        DPKG_DEB_COMPRESSOR_TYPE=none "$PACKAGING/assemble" "$KIND" "$glibc" "$PROGRAMS" built >&2
        mount -t overlay -o lowerdir=/,upperdir=changes,workdir=work overlay root
        mount --rbind /dev root/dev; mount -t proc proc root/proc; mount -t tmpfs run root/run
        mv built/* root/run/package
        rm -f root/var/lib/man-db/auto-update
        chroot root sh -exc "$SCRIPT"
    "#;
    let mut command = Command::new("unshare");
    command.args(["--mount", "--net", "--pid", "--fork", "sh", "-ec", setup]).env_remove("PTS_HOME");
    command.env("SCRATCH", scratch.path()).env("PACKAGING", PACKAGING).env("PROGRAMS", programs());
    command.env("KIND", kind).env("SCRIPT", script).output().unwrap().into()
}

/// systemd makes a unit of an init script that has none. If that script hands over to systemd, it waits for itself.
#[test]
#[ignore = "needs root"]
fn the_init_script_that_a_removal_leaves_does_not_call_systemd() {
    let script = r#"
        start_under_systemd() {
            mkdir -p /run/systemd/system /run/recorder
            ln -sf /bin/echo /run/recorder/systemctl
            asked=$(PATH=/run/recorder:$PATH /etc/init.d/ptsd start)
            echo "$1: systemctl was asked [$asked]"
            rmdir /run/systemd/system
        }
        dpkg --install /run/package
        start_under_systemd installed
        dpkg --remove pts
        start_under_systemd removed
        ln -s /bin/false /usr/local/bin/ptsd
        start_under_systemd "removed, with another ptsd"
    "#;
    let expected = [
        "installed: systemctl was asked [start ptsd]",
        "removed: systemctl was asked []",
        "removed, with another ptsd: systemctl was asked []",
    ];
    with_package("deb", script).expect(0, &expected);
}

#[test]
#[ignore = "needs root"]
fn the_rpm_is_enabled_at_boot_unless_the_host_says_otherwise() {
    let script = r#"
        report() { echo "$1: $(systemctl is-enabled ptsd 2>&1)."; }
        mkdir -p /usr/lib/systemd/system-preset /etc/systemd/system-preset
        # As on RHEL.
        echo 'disable *' >/usr/lib/systemd/system-preset/99-default-disable.preset
        rpm --install --nodeps /run/package
        report installed
        rpm --erase --nodeps pts
        test ! -L /etc/systemd/system/multi-user.target.wants/ptsd.service
        echo 'disable ptsd.service' >/etc/systemd/system-preset/10-local.preset
        rpm --install --nodeps /run/package
        report overruled
    "#;
    with_package("rpm", script).expect(0, &["installed: enabled.", "overruled: disabled."]);
}

#[test]
#[ignore = "needs root"]
fn one_command_sets_up_the_home_that_an_instances_unit_names() {
    let script = r#"
        dpkg --install /run/package
        ptsconfigure -instance loads -init
        systemctl enable ptsd@loads
        systemd-analyze verify --man=no ptsd@loads.service
        home=$(sed -n 's/%i/loads/; s/^Environment=PTS_HOME=//p' /usr/lib/systemd/system/ptsd@.service)
        echo "the owner of $home is $(stat -c %U "$home/set.key")"
        dpkg --purge pts
        test ! -L /etc/systemd/system/multi-user.target.wants/ptsd@loads.service
    "#;
    with_package("deb", script).expect(0, &["port 52673", "the owner of /opt/ibm/nzpts/instances/loads is pts"]);
}

#[test]
fn a_program_that_needs_a_later_glibc_is_not_packaged() {
    let output = tempfile::tempdir().unwrap();
    let mut assemble = Command::new(format!("{PACKAGING}/assemble"));
    // As text or as a fraction, 2.9 would be later than any release that Rust supports.
    assemble.args(["deb", "2.9"]).arg(programs()).arg(output.path());
    Outcome::from(assemble.output().unwrap()).expect_one_line(1, &["need GLIBC_2.", "glibc 2.9"]);
    assert_eq!(output.path().read_dir().unwrap().count(), 0);
}
