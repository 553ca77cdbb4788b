//! A cluster of one shard can hold responses under the names that have no group, from the release before clusters were
//! known. Each is moved to its group when it is first asked for.

use bytes::Bytes;
use redis::{RedisResult, cmd};

use super::{Redis, connecting::Connection, script::Group};
use crate::store::{Entry, FencingToken, Key, State};

impl Redis {
    /// Returns whether there was one to move.
    pub(super) async fn move_to_group(&self, connection: &mut Connection, key: Key) -> RedisResult<bool> {
        if !connection.is_cluster() {
            return Ok(false);
        }
        let hash = Group::UNSHARDED.hash(key);
        let fields: (Option<FencingToken>, Option<i64>, Option<Bytes>, Option<Bytes>) =
            connection.query(cmd("HMGET").arg(&hash).arg(&["token", "lease", "input", "request"])).await?;
        let (Some(token), lease_ends, Some(input), request) = fields else { return Ok(false) };
        if lease_ends.is_some_and(|end| end > jiff::Timestamp::now().as_millisecond()) {
            return Err(std::io::Error::other("the release before is still running this response").into());
        }
        let log = Group::UNSHARDED.log(key, token);
        let records: Vec<Bytes> = connection.query(cmd("LRANGE").arg(&log).arg(0).arg(-1)).await?;
        if !records.is_empty() {
            let state = if lease_ends.is_some() { State::Foreground } else { State::Finished };
            let entry = Entry { records, input, request: request.unwrap_or_default(), room: 0 };
            self.create_on(connection, key, token, state, &entry).await?;
        }
        for name in [hash, log] {
            connection.query::<()>(cmd("UNLINK").arg(name)).await?;
        }
        Ok(true)
    }
}
