//! Who a request is from, and how far its headers are believed.

use std::sync::Arc;

use lastword_policy::fair::Owner;
use lastword_protocol::Salt;
use sha2::{Digest, Sha256};

use super::{Account, Keyring, proof};
use crate::base::{
    resume,
    secret::{ExposeSecret, Secret},
};

#[derive(Clone, Default)]
pub struct Identity {
    /// The key that it shows. Where one is required, no other counts.
    pub key: Option<Secret>,
    /// Whose that key is, if this process has checked it.
    pub account: Option<Arc<Account>>,
    /// Its line in a queue.
    pub owner: Owner,
    /// Whether it may say that it is a gateway, and that an answer has begun.
    pub is_trusted: bool,
    pub is_gateway: bool,
    /// Whether a resume string of its own puts it before new requests. Anybody can make one up, so it must not pass
    /// a stranger's. A gateway has judged its client's already.
    pub may_resume_first: bool,
    /// From a gateway that has checked the key.
    given_salt: Option<Salt>,
}

impl Identity {
    pub fn of(key: Option<Secret>, account: Option<Arc<Account>>) -> Self {
        Self { key, owner: account.as_ref().map_or(0, |it| it.owner), account, ..Self::default() }
    }

    pub fn name(&self) -> Option<&str> {
        self.account.as_ref().map(|account| &*account.name)
    }
}

impl Keyring {
    /// A gateway trusts nobody, and so is not a pod.
    pub fn identify<'a>(&self, header: impl Fn(&str) -> Option<&'a str>, is_pod: bool) -> Identity {
        let accounts = self.accounts.read().clone();
        let mut shown =
            [header("authorization").and_then(bearer), header("x-api-key").map(str::trim)].into_iter().flatten();
        let (key, account) = match self.is_required() {
            true => shown.find_map(|key| Some((key, accounts.by_proof.get(&proof(key))?.clone()))).unzip(),
            false => (shown.find(|key| !key.is_empty()), None),
        };
        let mut identity = Identity::of(key.map(Into::into), account);
        let (mut proofs, has_strangers) =
            (header(resume::PROOF_HEADER).unwrap_or_default().split(','), accounts.all.len() > 1);
        identity.is_trusted = is_pod
            && match &self.options.gateway_token {
                Some(token) => proofs.any(|it| proof(it) == proof(&proof(token.expose_secret()))),
                // A gateway has every key, and a client only its own.
                None if has_strangers => {
                    proofs.any(|it| accounts.by_proof.get(it).is_some_and(|it| it.owner != identity.owner))
                }
                // All who can call are one party.
                None => true,
            };
        identity.is_gateway = identity.is_trusted && header(resume::GATEWAY_HEADER).is_some();
        identity.may_resume_first = !identity.is_gateway && !has_strangers;
        let number = |name| u128::from_str_radix(header(name)?, 16).ok();
        if !self.is_required() {
            // Like a `cache_salt`, it opens only the cache of somebody who knows it.
            identity.given_salt = number(resume::SALT_HEADER);
            identity.owner = number(resume::OWNER_HEADER).filter(|_| identity.is_gateway).unwrap_or(0) as Owner;
        }
        identity
    }

    /// What a gateway tells one of our own pods about a request.
    pub fn headers_for_pod(&self, identity: &Identity) -> Vec<(&'static str, String)> {
        let accounts = self.accounts.read();
        let anothers_key = accounts.all.iter().find(|it| it.owner != identity.owner).map(|it| &it.keys[0]);
        let proofs = self.options.gateway_token.iter().chain(anothers_key).map(|it| proof(it.expose_secret()));
        let headers = [
            (resume::PROOF_HEADER, Some(Vec::from_iter(proofs).join(",")).filter(|it| !it.is_empty())),
            (resume::SALT_HEADER, self.salt(identity, false).map(|salt| format!("{salt:x}"))),
            (resume::OWNER_HEADER, identity.name().map(|_| format!("{:x}", identity.owner))),
        ];
        headers.into_iter().filter_map(|(name, value)| Some((name, value?))).collect()
    }

    /// What keeps a request's prompt from other keys. It is made of the key, so that no other can guess it.
    pub fn salt(&self, identity: &Identity, engine_checks_keys: bool) -> Option<Salt> {
        let key = identity.key.as_ref().filter(|_| identity.account.is_some() || engine_checks_keys);
        key.map(|key| salted(0, key.expose_secret().as_bytes()))
            .or(identity.given_salt)
            .filter(|_| !self.shares_cache())
    }
}

/// Saved prefixes hold the result, so it may never change.
pub fn salted(salt: Salt, more: &[u8]) -> Salt {
    let digest = Sha256::new_with_prefix("lastword salt\0").chain_update(salt.to_le_bytes()).chain_update(more);
    Salt::from_le_bytes(*digest.finalize().first_chunk().expect("it has 32 bytes"))
}

pub fn bearer(authorization: &str) -> Option<&str> {
    let (scheme, token) = authorization.split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then(|| token.trim())
}
