//! Saving and loading on the stand-in model, whose state lives in the blocks, so that a wrong one gives wrong tokens.

use std::{cell::RefCell, fs, os::unix::fs::FileExt, path::Path, time::SystemTime};

use lastword_protocol::{Sampling, SeqId, Sequence, Token};
use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

use super::*;
use crate::{backend::Capacity, sim::Sim};

struct Worker {
    engine: Engine<Sim>,
    saved: Saved,
    news: RefCell<Vec<PrefixNews>>,
}

impl Worker {
    fn start(folder: &Path, idle_blocks: usize, max_bytes: u64) -> Self {
        let capacity =
            Capacity { blocks: 1000, idle_blocks, prefill_tokens: 9999, row_tile: 1, runs_ahead: false, guesses: 0 };
        let sim = Sim::new("test", Duration::ZERO, capacity);
        let saved = Saved::new(
            &KvCacheDir { path: folder.into(), max_bytes, model: "test".into() },
            &WorkerInfo::default(),
            &sim,
        );
        let (mut engine, news) = (Engine::new(sim, 1), RefCell::<Vec<_>>::default());
        saved.load(&mut engine, |it| news.borrow_mut().push(it));
        Self { engine, saved, news }
    }

    /// How much of the prompt was cached, and the answer.
    fn ask(&mut self, prompt: &[Token]) -> (usize, Vec<Token>) {
        let (id, tokens) = (SeqId { lease: 0, choice: 0 }, [prompt, &[1]].concat());
        self.engine.add(Sequence {
            id,
            prompt_len: tokens.len(),
            tokens,
            sampling: Sampling::greedy(4),
            salt: 0,
            owner: 0,
            warm_up: false,
        });
        let emitted: Vec<_> = (0..4).flat_map(|_| self.engine.step().emitted).collect();
        assert!(self.engine.is_idle());
        (emitted[0].cached, emitted.iter().map(|emitted| emitted.token).collect())
    }

    fn stop(mut self) {
        self.saved.save(&mut self.engine, Instant::now() + Duration::from_secs(60), drop);
    }
}

fn files(folder: &Path) -> Vec<std::path::PathBuf> {
    fs::read_dir(folder).unwrap().map(|file| file.unwrap().path()).collect()
}

const ROOMY: u64 = 1 << 20;

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 64, ..Default::default() })]

    #[test]
    fn workers_that_share_a_folder_never_get_a_wrong_block(
        lives in vec((vec((0..700u32, 0..3u32, 0..90usize), 1..6), 1..200usize), 1..5),
        max_bytes in 1000..40_000u64,
    ) {
        let (folder, unused) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
        let mut cold = Worker::start(unused.path(), 0, 0);
        for (prompts, idle_blocks) in lives {
            let mut worker = Worker::start(folder.path(), idle_blocks, max_bytes);
            for (shared, own, length) in prompts {
                let prompt: Vec<_> = (0..shared).map(|at| at % 250).chain(vec![own; length]).collect();
                prop_assert_eq!(worker.ask(&prompt).1, cold.ask(&prompt).1);
            }
            worker.stop();
            prop_assert!(files(folder.path()).iter().map(|it| fs::metadata(it).unwrap().len()).sum::<u64>() <= max_bytes);
        }
    }
}

#[test]
fn what_is_used_most_outlasts_what_later_workers_use_once() {
    let folder = tempfile::tempdir().unwrap();
    // Room for two prompts of 256 tokens.
    let start = || Worker::start(folder.path(), 100, 7000);
    let mut first = start();
    [7, 7, 7, 1, 2].into_iter().for_each(|token| drop(first.ask(&[token; 256])));
    first.stop();
    let mut second = start();
    [3, 4].into_iter().for_each(|token| drop(second.ask(&[token; 256])));
    second.stop();
    let mut third = start();
    assert_eq!([1, 2, 3, 4, 7].map(|token| third.ask(&[token; 256]).0), [0, 0, 0, 256, 256]);
    // A small cache takes the most used.
    assert_eq!(Worker::start(folder.path(), 10, 7000).ask(&[7; 256]).0, 160);
}

#[test]
fn a_prefix_that_branches_comes_back_whole_and_is_written_once() {
    let folder = tempfile::tempdir().unwrap();
    let prompts = [1, 2, 3].map(|own| [vec![9; 592], vec![own; 48]].concat());
    for cached in [[0, 592, 592], [640; 3]] {
        let mut worker = Worker::start(folder.path(), 100, ROOMY);
        assert_eq!(prompts.each_ref().map(|prompt| worker.ask(prompt).0), cached);
        worker.stop();
        assert_eq!(files(folder.path()).len(), 3 + 3);
    }
}

#[test]
fn a_file_with_any_byte_changed_or_cut_anywhere_is_passed_over() {
    let folder = tempfile::tempdir().unwrap();
    let mut worker = Worker::start(folder.path(), 100, ROOMY);
    let answer = worker.ask(&[5; 16]).1;
    worker.stop();
    let [file] = &files(folder.path())[..] else { panic!("one run is one file") };
    let whole = fs::read(file).unwrap();
    for at in 0..whole.len() {
        let mut changed = whole.clone();
        changed[at] ^= 0x80;
        for bytes in [&changed[..], &whole[..at]] {
            fs::write(file, bytes).unwrap();
            let mut worker = Worker::start(folder.path(), 100, ROOMY);
            assert!(matches!(worker.news.borrow()[0], PrefixNews::PassedOver { files: 1, .. }), "byte {at}");
            assert_eq!(worker.ask(&[5; 16]), (0, answer.clone()));
        }
    }
}

#[test]
fn a_first_file_that_is_deleted_or_looks_foreign_comes_back_with_one_use() {
    let harms: [fn(&Path); 2] = [
        |file| fs::remove_file(file).unwrap(),
        |file| fs::File::options().write(true).open(file).unwrap().write_all_at(b"other", 10).unwrap(),
    ];
    for harm in harms {
        let folder = tempfile::tempdir().unwrap();
        let start = || Worker::start(folder.path(), 100, ROOMY);
        let mut first = start();
        (0..5).for_each(|_| drop(first.ask(&[7; 800])));
        first.stop();
        harm(files(folder.path()).iter().min().unwrap());
        let mut second = start();
        assert_eq!(second.ask(&[7; 800]).0, 0);
        second.stop();
        assert_eq!(start().ask(&[7; 800]).0, 800);
    }
}

#[test]
fn files_load_whatever_the_order_of_their_dates() {
    let folder = tempfile::tempdir().unwrap();
    let mut first = Worker::start(folder.path(), 100, ROOMY);
    let answer = first.ask(&[7; 1200]).1;
    first.stop();
    let mut files = files(folder.path());
    files.sort();
    for (file, age) in files.iter().zip([3, 5, 1, 4, 2]) {
        fs::File::open(file).unwrap().set_modified(SystemTime::now() - Duration::from_secs(age)).unwrap();
    }
    assert_eq!(Worker::start(folder.path(), 100, ROOMY).ask(&[7; 1200]), (1200, answer));
}

#[test]
fn a_save_that_runs_out_of_time_has_removed_only_what_it_replaced() {
    let folder = tempfile::tempdir().unwrap();
    // Room for four prompts of 256 tokens.
    let start = || Worker::start(folder.path(), 100, 13_000);
    let mut first = start();
    (0..4).for_each(|token| drop(first.ask(&[token; 256])));
    first.stop();
    let mut second = start();
    (4..8).for_each(|token| drop(second.ask(&[token; 256])));
    let (cache, backend) = second.engine.cache();
    let is_in_time = std::cell::Cell::new(true);
    let contents = |blocks: &[u32]| is_in_time.take().then(|| backend.read_blocks(blocks));
    second.saved.0.write(&cache.most_used(100), contents, |_| ()).unwrap();
    assert_eq!(files(folder.path()).len(), 4);
}

#[test]
fn a_save_removes_what_was_abandoned_and_nothing_else() {
    let folder = tempfile::tempdir().unwrap();
    for (name, age) in [("old.lwkv-partial", 600), ("new.lwkv-partial", 0), ("notes.txt", 600)] {
        let file = fs::File::create(folder.path().join(name)).unwrap();
        file.set_modified(SystemTime::now() - Duration::from_secs(age)).unwrap();
    }
    Worker::start(folder.path(), 100, ROOMY).stop();
    let mut left = files(folder.path());
    left.sort();
    assert_eq!(left, ["new.lwkv-partial", "notes.txt"].map(|name| folder.path().join(name)));
}
