//! The API keys that a server takes, and what it makes of the key that a request shows.

mod file;
mod identity;

use std::{
    collections::HashMap,
    path::PathBuf,
    sync::{Arc, atomic::AtomicUsize},
    thread,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
pub use identity::{Identity, bearer, salted};
use indexmap::IndexMap;
use lastword_policy::fair::Owner;
use parking_lot::RwLock;
use sha2::{Digest, Sha256};
use tracing::{error, info};

use super::{
    flags::Keys,
    secret::{ExposeSecret, Secret},
};

const READ_EVERY: Duration = Duration::from_millis(500);

pub struct Keyring {
    options: Keys,
    accounts: RwLock<Arc<Accounts>>,
}

/// A name in the file with its keys, or one key of `--api-key`.
pub struct Account {
    pub name: Arc<str>,
    /// If not, the name is only its place on the command line.
    pub is_named: bool,
    /// At least one.
    pub keys: Vec<Secret>,
    /// What its requests hold of `budget::REQUESTS`.
    pub memory: Arc<AtomicUsize>,
    owner: Owner,
}

#[derive(Default)]
struct Accounts {
    all: Vec<Arc<Account>>,
    /// By each key's `proof`. Digests are compared, so that the time says nothing of a key.
    by_proof: HashMap<String, Arc<Account>>,
}

impl Keyring {
    pub fn open(options: &Keys) -> Result<Arc<Self>> {
        let ring = Self { options: options.clone(), accounts: RwLock::default() };
        let Some(path) = &options.api_key_file else {
            ring.replace(IndexMap::new());
            return Ok(ring.into());
        };
        let read = || -> Result<_> {
            let named = file::parse(&file::read(path)?)?;
            ensure!(!named.is_empty(), "it has no key");
            Ok(named)
        };
        ring.replace(read().context("--api-key-file cannot be used")?);
        Ok(ring.into())
    }

    /// Reads the file again whenever it has changed, and calls `changed`. It polls, because the kubelet swaps a link
    /// above the file, and on a thread of its own, because a disk may hang.
    pub fn watch(self: Arc<Self>, changed: impl Fn(&Self) + Send + 'static) {
        let Some(path) = self.options.api_key_file.clone() else { return };
        thread::spawn(move || {
            let read = |path: &PathBuf| file::read(path).map_err(|error| error.to_string());
            let text_of = |read: &Result<Secret, String>| read.as_ref().ok().map(|it| proof(it.expose_secret()));
            let (mut seen, mut taken) = (None, None);
            loop {
                let text = read(&path);
                let now = Some(text_of(&text));
                // Only once it has stood still, so that a file that is half written locks nobody out.
                if std::mem::replace(&mut seen, now.clone()) == now && taken != now {
                    taken = now;
                    match text.and_then(|text| file::parse(&text).map_err(|error| error.to_string())) {
                        Ok(named) => {
                            let (names, keys) = (named.len(), named.values().map(Vec::len).sum::<usize>());
                            self.replace(named);
                            changed(&self);
                            info!(names, keys, "API keys read");
                        }
                        Err(cause) => error!(cause, "--api-key-file cannot be used, so the keys stay as they were"),
                    }
                }
                thread::sleep(READ_EVERY);
            }
        });
    }

    fn replace(&self, named: IndexMap<String, Vec<Secret>>) {
        let (old, mut new) = (self.accounts(), Accounts::default());
        let given =
            (1..).zip(&self.options.api_keys).map(|(at, key)| (format!("api-key-{at}"), vec![key.clone()], false));
        // The file comes first, so a key that is in both has its name.
        for (name, mut keys, is_named) in named.into_iter().map(|(name, keys)| (name, keys, true)).chain(given) {
            keys.retain(|key| !new.by_proof.contains_key(&proof(key.expose_secret())));
            let memory = old.iter().find(|it| *it.name == name).map(|it| it.memory.clone()).unwrap_or_default();
            let owner = Owner::from_le_bytes(*Sha256::digest(&name).first_chunk().expect("it has 32 bytes"));
            let account = Arc::new(Account { name: name.into(), is_named, keys, memory, owner });
            new.by_proof.extend(account.keys.iter().map(|key| (proof(key.expose_secret()), account.clone())));
            new.all.extend((!account.keys.is_empty()).then_some(account));
        }
        *self.accounts.write() = new.into();
    }

    /// Whether a request must show a key. A file that has been emptied lets nobody in.
    pub fn is_required(&self) -> bool {
        self.options.api_key_file.is_some() || !self.options.api_keys.is_empty()
    }

    pub fn shares_cache(&self) -> bool {
        self.options.share_prefix_cache
    }

    /// Whether its keys belong to more than one account.
    pub fn has_strangers(&self) -> bool {
        self.accounts.read().all.len() > 1
    }

    pub fn accounts(&self) -> Vec<Arc<Account>> {
        self.accounts.read().all.clone()
    }

    /// For this process's own calls to a pod.
    pub fn any_key(&self) -> Option<Secret> {
        self.options.api_keys.first().cloned().or_else(|| Some(self.accounts.read().all.first()?.keys[0].clone()))
    }

    /// Another key of the same name, if this request's has been taken out of the file since it was let in.
    pub fn successor(&self, identity: &Identity) -> Option<Secret> {
        let (accounts, account) = (self.accounts.read(), identity.account.as_ref().filter(|it| it.is_named)?);
        let is_gone = !accounts.by_proof.contains_key(&proof(identity.key.as_ref()?.expose_secret()));
        is_gone.then(|| Some(accounts.all.iter().find(|it| it.name == account.name)?.keys[0].clone()))?
    }
}

/// Shows that one has a secret, to another who has it too.
fn proof(secret: &str) -> String {
    hex::encode(Sha256::new_with_prefix("lastword proof\0").chain_update(secret).finalize())
}
