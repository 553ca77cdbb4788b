//! Calls `redis.lua`, which has the layout of the keys. A script must declare each key that it touches.

use std::{sync::LazyLock, time::Duration};

use redis::{FromRedisValue, RedisResult, Script, ToRedisArgs};

use super::connecting::Connection;
use crate::store::{FencingToken, Key};

const SOURCE: &str = include_str!("../redis.lua");
static DIGEST: LazyLock<String> = LazyLock::new(|| Script::new(SOURCE).get_hash().into());

/// What the names of responses that may be in one call begin with.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Group(Option<u8>);

impl Group {
    pub const UNSHARDED: Self = Self(None);

    pub fn of(key: Key, connection: &Connection) -> Self {
        Self(connection.is_cluster().then_some(key.0.to_be_bytes()[0] >> 4))
    }

    pub fn all(connection: &Connection) -> Vec<Self> {
        if connection.is_cluster() { (0..16).map(|digit| Self(Some(digit))).collect() } else { vec![Self::UNSHARDED] }
    }

    fn name(self, rest: std::fmt::Arguments<'_>) -> String {
        self.0.map_or_else(|| format!("lastword:{rest}"), |digit| format!("lastword:{{{digit:x}}}:{rest}"))
    }

    pub fn background(self) -> String {
        self.name(format_args!("background"))
    }

    pub fn hash(self, key: Key) -> String {
        self.name(format_args!("{key}"))
    }

    pub fn log(self, key: Key, token: FencingToken) -> String {
        self.name(format_args!("{key}:{token}"))
    }
}

pub struct Operation<'a> {
    pub name: &'a str,
    pub lease: Duration,
    pub retention: Duration,
    /// All of one group, each with the token that its list is taken to have.
    pub responses: &'a [(Key, FencingToken)],
    /// What a claim renames the list to.
    pub new_token: Option<FencingToken>,
}

impl Operation<'_> {
    pub async fn run<T: FromRedisValue>(
        &self,
        connection: &mut Connection,
        group: Group,
        more: impl ToRedisArgs,
    ) -> RedisResult<T> {
        let mut keys = vec![group.background()];
        for &(key, token) in self.responses {
            keys.extend([group.hash(key), group.log(key, token)]);
            keys.extend(self.new_token.map(|token| group.log(key, token)));
        }
        let named = Vec::from_iter(self.responses.iter().map(|(key, token)| (key.to_string(), token)));
        let times = [self.lease, self.retention].map(|time| time.as_millis() as u64);
        evaluate(connection, &keys, (self.name, &times, named, more)).await
    }
}

/// The crate would load a missing script on every node of a cluster, and fail if one is down.
pub async fn evaluate<T: FromRedisValue>(
    connection: &mut Connection,
    keys: &[String],
    arguments: impl ToRedisArgs,
) -> RedisResult<T> {
    let command = |name, script: &str| {
        let mut command = redis::cmd(name);
        command.arg(script).arg(keys.len()).arg(keys).arg(&arguments);
        command
    };
    match connection.query(&command("EVALSHA", &DIGEST)).await {
        Err(error) if error.code() == Some("NOSCRIPT") => connection.query(&command("EVAL", SOURCE)).await,
        result => result,
    }
}
