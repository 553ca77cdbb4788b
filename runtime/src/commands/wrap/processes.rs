//! This process's own children. Only their parent can signal them safely, since only it knows when an id is free again.

use std::fs;

use nix::unistd::Pid;

/// Zombies included.
pub fn children() -> Vec<Pid> {
    let own_id = std::process::id().to_string();
    let child = |entry: fs::DirEntry| {
        let id = entry.file_name().to_str()?.parse().ok()?;
        let stat = fs::read(entry.path().join("stat")).ok()?;
        // The name comes before the parent's id, in brackets, and may hold any byte.
        let after_name = stat.rsplit(|&byte| byte == b')').next()?;
        (after_name.split(|&byte| byte == b' ').nth(2)? == own_id.as_bytes()).then_some(Pid::from_raw(id))
    };
    fs::read_dir("/proc").into_iter().flatten().flatten().filter_map(child).collect()
}
