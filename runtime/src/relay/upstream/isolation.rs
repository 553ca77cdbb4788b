//! Keeps one key's prompts out of the prefix cache that another engine uses for the others.

use std::sync::Arc;

use lastword_policy::route::CallKind;
use serde_json::Value;

use super::{Call, Hints, Server};
use crate::base::{keys, secret::ExposeSecret};

pub const SALT: &str = "cache_salt";

#[derive(Clone, Copy, PartialEq)]
pub enum Isolation {
    /// It has no prefix cache that we know of, or sees to this itself.
    None,
    Salt,
    /// It may be such an engine, or a router in front of one. If it refuses a salt, it gets none.
    SaltIfTaken,
    /// It takes no salt, so with several keys its cache is turned off by this field.
    Switch(&'static str),
}

impl Server {
    /// The call, with what keeps its prompt from other keys in every request that is made of it.
    pub fn isolated(&self, call: &Arc<Call>, hints: &Hints) -> Arc<Call> {
        let is_locked = self.profile.hides_models || hints.engine_key.is_some();
        let Some(salt) = hints.keys.salt(&call.identity, is_locked).filter(|_| call.body.is_indexed()) else {
            return call.clone();
        };
        let salted = || {
            let salt = match call.body.get(SALT) {
                Value::Null => salt,
                own => keys::salted(salt, own.to_string().as_bytes()),
            };
            (SALT, format!("{salt:032x}").into())
        };
        let edit = match self.kind.isolation() {
            Isolation::Salt => salted(),
            // A call that is passed on is not tried again without it. SGLang looks like this to one who has no key.
            Isolation::SaltIfTaken if call.kind == CallKind::Resumable || self.profile.hides_models => {
                if self.additions.refused().contains(SALT) {
                    return call.clone();
                }
                salted()
            }
            Isolation::Switch(field) if !has_one_key(hints) => (field, false.into()),
            _ => return call.clone(),
        };
        let mut call = Call::clone(call);
        call.body.standing = Some(edit);
        call.into()
    }
}

/// llama-server takes several with commas between them.
fn has_one_key(hints: &Hints) -> bool {
    match hints.keys.is_required() {
        true => !hints.keys.has_strangers(),
        false => hints.engine_key.as_ref().is_some_and(|key| !key.expose_secret().contains(',')),
    }
}
