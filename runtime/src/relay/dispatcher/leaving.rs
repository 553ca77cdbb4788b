//! Readies the resume strings of a process that is leaving.
//!
//! A string needs a digest of its whole request. At the deadline there is no time to make those of many large ones.

use std::{sync::Arc, time::Duration};

use lastword_policy::pod::Phase;
use tokio::time::sleep;

use super::Dispatcher;
use crate::base::offload;

/// A drain can be undone, and a later one then finds other requests.
const LOOK_EVERY: Duration = Duration::from_millis(500);

impl Dispatcher {
    pub(super) async fn keep_digesting(self: Arc<Self>) {
        loop {
            self.board.reached(Phase::Finish).await;
            let calls: Vec<_> = self.shared.lock().relays.values().map(|it| it.call.clone()).collect();
            for call in calls.iter().filter_map(|it| it.upgrade()).filter(|it| it.bytes_to_digest() > 0) {
                let _ = offload::run(call.bytes_to_digest(), move || call.digest()).await;
            }
            sleep(LOOK_EVERY).await;
        }
    }
}
