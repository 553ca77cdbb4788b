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
        for (name, entry) in self.list(PARTIAL)? {
            if entry.date.elapsed().is_ok_and(|age| age > ABANDONED) {
                self.remove(&name);
            }
        }
        let there = self.list(EXTENSION)?;
        let ours = self.entries_for(runs, &there);
        let mut surplus = self.surplus(there.clone().into_iter().chain(ours.iter().cloned()).collect());
        let unwanted: HashSet<_> = surplus.iter().cloned().collect();
        let mut total: u64 = there.values().map(|entry| entry.length).sum();
        for (run, (name, entry)) in runs.iter().zip(&ours).filter(|(_, (name, _))| !unwanted.contains(name)) {
            let old_length = there.get(name).map_or(0, |old| old.length);
            if old_length != entry.length || !self.renew(name, run, entry.date) {
                let Some(contents) = contents(&run.blocks) else { return Ok(()) };
                // Before the write, since the volume may be no larger than the limit. Only as much as this file needs,
                // since time may be up before the next.
                total = total - old_length + entry.length;
                while let Some(worst) = surplus.pop_if(|_| total > self.max_bytes) {
                    total -= there.get(&worst).map_or(0, |old| old.length);
                    self.remove(&worst);
                }
                let mut file = self.partial_file()?;
                self.format.write(&mut file, run, &contents)?;
                // Not every file system takes a date, and the order is all that is lost without one.
                let _ = file.as_file().set_modified(entry.date);
                file.persist(self.path.join(name))?;
            }
            saved(run);
        }
        // Another worker may have saved meanwhile.
        self.surplus(self.list(EXTENSION)?).iter().for_each(|name| self.remove(name));
        Ok(())
    }

    fn entries_for(&self, runs: &[Run], there: &HashMap<String, Entry>) -> Vec<(String, Entry)> {
        let now = SystemTime::now();
        let entry = |(rank, run): (u64, &Run)| {
            let (name, date) = (self.format.name(run), now - HEAD_START / run.uses - Duration::from_millis(rank));
            let date = there.get(&name).map_or(date, |entry| entry.date.max(date));
            (name, Entry { date, length: self.format.length(run) })
        };
        let mut entries: Vec<_> = (0..).zip(runs).map(entry).collect();
        // A run is of no use without the one before it, so that must be loaded sooner and removed later.
        for (at, run) in runs.iter().enumerate().rev() {
            if let Some(before) = run.before {
                entries[before].1.date = entries[before].1.date.max(entries[at].1.date);
            }
        }
        entries
    }

    /// Gives a run's file a new date. Returns whether it could, and the file is not one to write again.
    fn renew(&self, name: &str, run: &Run, date: SystemTime) -> bool {
        let file = File::open(self.path.join(name));
        file.is_ok_and(|mut file| self.format.is_of(&mut file, run) && file.set_modified(date).is_ok())
    }

    /// They reveal prompts, so only the owner and the group may read them.
    fn partial_file(&self) -> io::Result<NamedTempFile> {
        tempfile::Builder::new()
            .prefix("")
            .suffix(PARTIAL)
            .permissions(Permissions::from_mode(0o640))
            .tempfile_in(&self.path)
    }

    /// The names of those that do not fit, worst last.
    fn surplus(&self, entries: HashMap<String, Entry>) -> Vec<String> {
        let (mut total, mut surplus) = (0, Vec::new());
        for (name, entry) in best_first(entries) {
            // One that could never fit must not push out all that come after it.
            let could_fit = entry.length <= self.max_bytes;
            total += if could_fit { entry.length } else { 0 };
            if !could_fit || total > self.max_bytes {
                surplus.push(name);
            }
        }
        surplus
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
