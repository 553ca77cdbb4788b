//! Compiles a client's grammar once in a process of its own, before any worker gets it.
//!
//! A small schema can overflow llguidance's stack or take it exponential time, and neither can be caught in a thread.

use std::{
    collections::BTreeSet,
    io::{self, Read},
    process::{self, Stdio},
    time::Duration,
};

use lastword_protocol::grammar::{Compiler, GrammarError, Lexicon};
use nix::sys::resource::{Resource, setrlimit};
use parking_lot::Mutex;
use sha2::{Digest, Sha256};
use tokio::{io::AsyncWriteExt, process::Command, sync::Semaphore, time::timeout};

const CPU_SECONDS: u64 = 1;
const MEMORY: u64 = 256 << 20;
/// For a turn, and then for the child. Together they are less than a gateway waits.
const PATIENCE: Duration = Duration::from_secs(9);
const REMEMBERED: usize = 4096;

static AT_ONCE: Semaphore = Semaphore::const_new(4);
/// Digests of grammars that have passed, since most clients send the same few.
static SOUND: Mutex<BTreeSet<[u8; 32]>> = Mutex::new(BTreeSet::new());

pub enum Verdict {
    Sound,
    Faulty(String),
    /// Too many others are being tried.
    Busy,
}

pub async fn check(lark: &str, vocab_size: usize) -> io::Result<Verdict> {
    let digest = Sha256::digest(lark).into();
    if SOUND.lock().contains(&digest) {
        return Ok(Verdict::Sound);
    }
    let Ok(_turn) = timeout(PATIENCE, AT_ONCE.acquire()).await else { return Ok(Verdict::Busy) };
    let verdict = in_child(lark, vocab_size).await?;
    if matches!(verdict, Verdict::Sound) {
        let mut sound = SOUND.lock();
        if sound.len() == REMEMBERED {
            sound.clear();
        }
        sound.insert(digest);
    }
    Ok(verdict)
}

async fn in_child(lark: &str, vocab_size: usize) -> io::Result<Verdict> {
    // This path stays good when the program has been replaced on disk.
    let mut command = Command::new("/proc/self/exe");
    command.args(["try-grammar", &vocab_size.to_string()]).process_group(0).kill_on_drop(true);
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn()?;
    let run = async {
        child.stdin.take().expect("piped").write_all(lark.as_bytes()).await?;
        child.wait_with_output().await
    };
    let Ok(output) = timeout(PATIENCE, run).await else { return Ok(Verdict::Busy) };
    let output = output?;
    Ok(match output.status.code() {
        Some(0) => Verdict::Sound,
        Some(1) => Verdict::Faulty(String::from_utf8_lossy(&output.stdout).lines().next().unwrap_or_default().into()),
        _ => Verdict::Faulty(format!(
            "it is over the limit of {CPU_SECONDS} s, {} MiB or the stack's depth",
            MEMORY >> 20
        )),
    })
}

/// The child's side. Single bytes stand in for the vocabulary, which would take longer to load than most grammars.
pub fn run(vocab_size: usize) -> anyhow::Result<()> {
    for (resource, limit) in
        [(Resource::RLIMIT_CPU, CPU_SECONDS), (Resource::RLIMIT_DATA, MEMORY), (Resource::RLIMIT_CORE, 0)]
    {
        setrlimit(resource, limit, limit)?;
    }
    let mut lark = String::new();
    io::stdin().read_to_string(&mut lark)?;
    let mut tokens: Vec<_> = (0..u8::MAX).map(|byte| vec![byte]).chain([b"\xFFend".into()]).collect();
    tokens.resize(vocab_size.max(tokens.len()), Vec::new());
    let mut compiler = Compiler::new(Lexicon { tokens, end_tokens: vec![u8::MAX.into()] });
    // A quarter of the stack that a worker gives it.
    let compile = move || compiler.start(0, &lark, &[])?.compute_mask();
    let compiled = std::thread::Builder::new().stack_size(2 << 20).spawn(compile)?.join();
    if let Err(GrammarError(fault)) = compiled.unwrap_or(Err(GrammarError("llguidance failed on it".into()))) {
        println!("{fault}");
        process::exit(1);
    }
    Ok(())
}
