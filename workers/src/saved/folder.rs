//! The folder of saved runs, which any number of workers share with no lock.
//!
//! A file gets its name only when it is whole. Its date says what it is worth: the newest are loaded first, and the
//! oldest make room. So every worker's saves fall into one order, and any file may vanish at any time.

use std::{
    cmp::Reverse,
    collections::{HashMap, HashSet},
    fs::{self, File, Permissions},
    io,
    os::unix::fs::PermissionsExt,
    path::PathBuf,
    time::{Duration, SystemTime},
};

use tempfile::NamedTempFile;

use super::file::{EXTENSION, Format, SavedRun, Unfit};
use crate::blocks::Run;

const PARTIAL: &str = ".lwkv-partial";
/// No writer is still at a file that is this old.
const ABANDONED: Duration = Duration::from_secs(60);
/// A run is dated back by this over its number of uses, so that a system prompt outlasts what later pods used once.
const HEAD_START: Duration = Duration::from_secs(3600);

#[derive(Clone)]
pub struct Folder {
    pub path: PathBuf,
    pub max_bytes: u64,
    pub format: Format,
}

pub enum Found {
    Run(SavedRun),
    Unfit {
        name: String,
        reason: String,
    },
    /// An operator should hear of it before the shutdown.
    Unwritable(io::Error),
}

#[derive(Clone, Copy)]
struct Entry {
    date: SystemTime,
    length: u64,
}

impl Folder {
    /// Hands over the files, best first, for as long as `take` wants more.
    pub fn read(&self, take: impl Fn(Found) -> bool) -> io::Result<()> {
        fs::create_dir_all(&self.path)?;
        if let Err(error) = tempfile::tempfile_in(&self.path) {
            take(Found::Unwritable(error));
        }
        for name in self.list(PARTIAL)?.into_keys() {
            take(Found::Unfit { name, reason: "half written".into() });
        }
        let mut room = self.max_bytes;
        for (name, entry) in best_first(self.list(EXTENSION)?) {
            let read = || match entry.length <= room {
                true => self.format.read(&mut File::open(self.path.join(&name))?, entry.length),
                false => Err(Unfit::Foreign("past --kv-cache-dir-size")),
            };
            let found = match read() {
                Ok(run) => {
                    room -= entry.length;
                    Found::Run(run)
                }
                Err(Unfit::Unreadable(error)) if error.kind() == io::ErrorKind::NotFound => continue,
                Err(Unfit::Unreadable(error)) => Found::Unfit { name, reason: error.to_string() },
                Err(Unfit::Foreign(reason)) => Found::Unfit { name, reason: reason.into() },
                Err(Unfit::Damaged(reason)) => {
                    // A save would otherwise take it for the run whose name it has.
                    self.remove(&name);
                    Found::Unfit { name, reason: reason.into() }
                }
            };
            if !take(found) {
                break;
            }
        }
        Ok(())
    }

    /// `runs` are best first. `contents` gives their blocks, or `None` once time is up.
    pub fn write(
        &self,
        runs: &[Run],
        contents: impl Fn(&[u32]) -> Option<Vec<u8>>,
        saved: impl Fn(&Run),
    ) -> io::Result<()> {
        fs::create_dir_all(&self.path)?;
        let (now, there) = (SystemTime::now(), self.list(EXTENSION)?);
        let entry = |(rank, run): (u64, &Run)| {
            let name = self.format.name(run);
            let date = now - HEAD_START / run.uses - Duration::from_millis(rank);
            let date = there.get(&name).map_or(date, |entry| entry.date.max(date));
            (name, Entry { date, length: self.format.length(run) })
        };
        let ours: Vec<_> = (0..).zip(runs).map(entry).collect();
        // First, so that the folder stays within its size, which may be all that its volume has.
        let kept = self.make_room(there.clone().into_iter().chain(ours.iter().cloned()).collect())?;
        for (run, (name, entry)) in runs.iter().zip(&ours).filter(|(_, (name, _))| kept.contains(name)) {
            let is_there = there.get(name).is_some_and(|old| old.length == entry.length);
            let redate = || File::open(self.path.join(name))?.set_modified(entry.date);
            if !is_there || redate().is_err() {
                let Some(contents) = contents(&run.blocks) else { return Ok(()) };
                let mut file = self.partial_file()?;
                self.format.write(&mut file, run, &contents)?;
                // Not every file system takes a date, and the order is all that is lost without one.
                let _ = file.as_file().set_modified(entry.date);
                file.persist(self.path.join(name))?;
            }
            saved(run);
        }
        // Another worker may have saved meanwhile.
        self.make_room(self.list(EXTENSION)?).map(drop)
    }

    /// They reveal prompts, so only the owner and the group may read them.
    fn partial_file(&self) -> io::Result<NamedTempFile> {
        tempfile::Builder::new()
            .prefix("")
            .suffix(PARTIAL)
            .permissions(Permissions::from_mode(0o640))
            .tempfile_in(&self.path)
    }

    /// Removes what does not fit, and what was left half written. Returns the names of the rest.
    fn make_room(&self, entries: HashMap<String, Entry>) -> io::Result<HashSet<String>> {
        for (name, entry) in self.list(PARTIAL)? {
            if entry.date.elapsed().is_ok_and(|age| age > ABANDONED) {
                self.remove(&name);
            }
        }
        let (mut total, mut kept) = (0, HashSet::new());
        for (name, entry) in best_first(entries) {
            // One that could never fit must not push out all that come after it.
            let could_fit = entry.length <= self.max_bytes;
            total += if could_fit { entry.length } else { 0 };
            if could_fit && total <= self.max_bytes {
                kept.insert(name);
            } else {
                self.remove(&name);
            }
        }
        Ok(kept)
    }

    /// Another worker may have been first, or the folder may be read-only.
    fn remove(&self, name: &str) {
        let _ = fs::remove_file(self.path.join(name));
    }

    /// Whatever else is in the folder is left alone.
    fn list(&self, ending: &str) -> io::Result<HashMap<String, Entry>> {
        let entry = |file: fs::DirEntry| {
            let name = file.file_name().into_string().ok().filter(|name| name.ends_with(ending))?;
            let metadata = file.metadata().ok().filter(fs::Metadata::is_file)?;
            Some((name, Entry { date: metadata.modified().ok()?, length: metadata.len() }))
        };
        Ok(fs::read_dir(&self.path)?.flatten().filter_map(entry).collect())
    }
}

fn best_first(entries: HashMap<String, Entry>) -> Vec<(String, Entry)> {
    let mut entries: Vec<_> = entries.into_iter().collect();
    entries.sort_by_cached_key(|(name, entry)| (Reverse(entry.date), name.clone()));
    entries
}
