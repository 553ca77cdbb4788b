//! `--kv-cache-dir`: a worker saves its most used prefixes as it releases, and loads what is there as it starts.
//!
//! Only a thread of its own touches the disk. The worker waits for it until a deadline, and then leaves it behind.

mod file;
mod folder;
mod intake;
#[cfg(test)]
mod tests;

use std::{
    collections::BTreeMap,
    io, thread,
    time::{Duration, Instant},
};

use crossbeam_channel::{Receiver, RecvTimeoutError, Sender, bounded};
use lastword_protocol::{KvCacheDir, PrefixNews, WorkerInfo};

use self::{
    file::Format,
    folder::{Folder, Found},
    intake::Intake,
};
use crate::{BLOCK, backend::Backend, engine::Engine};

const LOAD_TIME: Duration = Duration::from_secs(5);
/// It also never takes over half of the time that a release has.
const SAVE_TIME: Duration = Duration::from_secs(2);

pub struct Saved(Folder);

/// From the thread that saves.
enum Saving {
    Wants(Vec<u32>, Sender<Vec<u8>>),
    Has { blocks: usize },
}

impl Saved {
    pub fn new(dir: &KvCacheDir, info: &WorkerInfo, backend: &impl Backend) -> Self {
        let model = format!("{} {:016x}", dir.model, info.weights_checksum.unwrap_or_default());
        let format = Format::new(&model, &info.number_format, backend.block_bytes());
        Self(Folder { path: dir.path.clone(), max_bytes: dir.max_bytes, format })
    }

    pub fn load(&self, engine: &mut Engine<impl Backend>, tell: impl Fn(PrefixNews)) {
        let (began, folder, (cache, backend)) = (Instant::now(), self.0.clone(), engine.cache());
        let mut disk = Disk::start(LOAD_TIME, move |found| folder.read(|file| found.send(Ok(file)).is_ok()));
        let (mut intake, mut passed_over) = (Intake::new(cache, backend), BTreeMap::<_, Vec<_>>::new());
        while intake.has_room() {
            match disk.next() {
                None => break,
                Some(Found::Run(run)) => intake.add(run),
                Some(Found::Unfit { name, reason }) => passed_over.entry(reason).or_default().push(name),
                Some(Found::Unwritable(error)) => tell(PrefixNews::Unwritable(error.to_string())),
            }
        }
        let blocks = intake.finish();
        for (reason, mut names) in passed_over {
            tell(PrefixNews::PassedOver { files: names.len(), example: names.swap_remove(0), reason });
        }
        if let Some(fault) = disk.fault {
            tell(PrefixNews::NotLoaded(format!("{}: {fault}", self.0.path.display())));
        }
        tell(PrefixNews::Loaded { tokens: blocks * BLOCK, took: began.elapsed() });
    }

    pub fn save(&self, engine: &mut Engine<impl Backend>, killed_at: Instant, tell: impl Fn(PrefixNews)) {
        let (began, folder, (cache, backend)) = (Instant::now(), self.0.clone(), engine.cache());
        let runs = cache.most_used(folder.max_bytes as usize / folder.format.block_bytes);
        let time = SAVE_TIME.min(killed_at.saturating_duration_since(Instant::now()) / 2);
        let mut disk = Disk::start(time, move |progress| {
            let contents = |blocks: &[u32]| {
                let (reply, bytes) = bounded(1);
                progress.send(Ok(Saving::Wants(blocks.into(), reply))).ok().and_then(|()| bytes.recv().ok())
            };
            folder.write(&runs, contents, |run| drop(progress.send(Ok(Saving::Has { blocks: run.blocks.len() }))))
        });
        let mut saved = 0;
        while let Some(progress) = disk.next() {
            match progress {
                Saving::Wants(blocks, reply) => drop(reply.send(backend.read_blocks(&blocks))),
                Saving::Has { blocks } => saved += blocks,
            }
        }
        if let Some(fault) = disk.fault {
            tell(PrefixNews::NotSaved(format!("{}: {fault}", self.0.path.display())));
        }
        tell(PrefixNews::Saved { tokens: saved * BLOCK, took: began.elapsed() });
    }
}

/// A thread that works on the disk, and what it sends.
struct Disk<T> {
    news: Receiver<io::Result<T>>,
    time: Duration,
    deadline: Instant,
    /// Why it did not get to the end.
    fault: Option<String>,
}

impl<T: Send + 'static> Disk<T> {
    fn start(time: Duration, work: impl FnOnce(&Sender<io::Result<T>>) -> io::Result<()> + Send + 'static) -> Self {
        let (sender, news) = bounded(1);
        // It is not joined, since a disk may never answer. It stops when it finds nobody listening.
        thread::spawn(move || work(&sender).map_err(|error| sender.send(Err(error)).is_ok()));
        Self { news, time, deadline: Instant::now() + time, fault: None }
    }

    fn next(&mut self) -> Option<T> {
        // A channel that always has news would never time out by itself.
        let is_late = Instant::now() > self.deadline;
        self.fault = match if is_late { Err(RecvTimeoutError::Timeout) } else { self.news.recv_deadline(self.deadline) }
        {
            Ok(Ok(news)) => return Some(news),
            Ok(Err(error)) => Some(error.to_string()),
            Err(RecvTimeoutError::Timeout) => Some(format!("it took longer than the {:.1?} that it may", self.time)),
            Err(RecvTimeoutError::Disconnected) => None,
        };
        None
    }
}
