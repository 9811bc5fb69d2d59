//! Mounts file systems other than ext4, each for one test. Mounting needs root.

use std::path::{Path, PathBuf};

use super::host::sh;

pub struct Mounted {
    place: PathBuf,
    loop_device: Option<String>,
}

impl Mounted {
    /// `command` is followed by the mount point.
    pub fn new(command: &str, place: &Path) -> Self {
        std::fs::create_dir_all(place).unwrap();
        sh(&format!("{command} '{}' >/dev/null 2>&1", place.display()));
        Self { place: place.into(), loop_device: None }
    }

    pub fn tmpfs(options: &str, place: &Path) -> Self {
        Self::new(&format!("mount -t tmpfs -o {options} none"), place)
    }

    /// A FUSE view of `beneath`, which is made if it is missing.
    pub fn bindfs(options: &str, beneath: &Path, place: &Path) -> Self {
        std::fs::create_dir_all(beneath).unwrap();
        Self::new(&format!("bindfs {options} '{}'", beneath.display()), place)
    }

    /// It ignores case, and has no modes, owners, links or extended attributes.
    pub fn exfat(place: &Path) -> Self {
        let image = place.with_extension("image");
        let image = image.display();
        let device =
            sh(&format!("truncate -s 32M '{image}'; mkfs.exfat '{image}' >/dev/null; losetup -f --show '{image}'"));
        let mut mounted = Self::new(&format!("mount.exfat-fuse {}", device.trim()), place);
        mounted.loop_device = Some(device);
        mounted
    }
}

impl Drop for Mounted {
    fn drop(&mut self) {
        sh(&format!("umount -l '{}' || true", self.place.display()));
        if let Some(device) = &self.loop_device {
            sh(&format!("losetup -d {device}"));
        }
    }
}
