//! Makes the contents of test files, and tampers with files on disk.

use std::fs::{self, File, FileTimes};
use std::io::Write;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::{Duration, SystemTime};

pub fn noise(seed: u64, length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

/// The first `length` bytes of TPC-H's lineitem table.
pub fn lineitem(length: usize) -> Vec<u8> {
    use tpchgen::{distribution::Distributions, generators::LineItemGenerator, text::TextPool};
    // The standard pool of comment text takes seconds to make.
    let words = Distributions::static_default();
    let mut bytes = Vec::new();
    let comments = TextPool::new(4 << 20, words);
    for row in LineItemGenerator::new_with_distributions_and_text_pool(1.0, 1, 1, words, &comments).iter() {
        if bytes.len() >= length {
            break;
        }
        writeln!(bytes, "{row}").unwrap();
    }
    bytes.truncate(length);
    bytes
}

pub fn set_mtime(path: &Path, mtime: SystemTime) {
    File::open(path).unwrap().set_times(FileTimes::new().set_modified(mtime)).unwrap();
}

pub fn days_ago(days: u64) -> SystemTime {
    SystemTime::now() - Duration::from_secs(days * 86_400)
}

/// Changes one byte, and leaves size and mtime as they were.
pub fn flip_quietly(path: &Path, offset: usize) {
    let mtime = fs::metadata(path).unwrap().modified().unwrap();
    let file = File::options().read(true).write(true).open(path).unwrap();
    let mut byte = [0];
    file.read_exact_at(&mut byte, offset as u64).unwrap();
    file.write_all_at(&[!byte[0]], offset as u64).unwrap();
    set_mtime(path, mtime);
}
