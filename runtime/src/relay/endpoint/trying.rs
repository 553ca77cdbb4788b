//! When an upstream's trial falls due, and what is kept of it.

use std::{sync::Arc, time::Duration};

use lastword_policy::route::Probe;
use tokio::time::timeout;
use tracing::{info, warn};

use super::{Endpoint, Found};
use crate::relay::{
    trial,
    upstream::{Finding, Kind, Profile, Promise, Server, Trial, TrialResult, Way},
};

const FIRST_TRIAL_RETRY: Duration = Duration::from_millis(250);
const LAST_TRIAL_RETRY: Duration = Duration::from_secs(30);

impl Endpoint {
    /// Adds the trial's result to a finding. Another release may be there after an absence, so it is then tried again.
    pub(super) fn note_trial(&self, found: &mut Found, kind: &'static dyn Kind, finding: &mut Finding) {
        let is_untried =
            |profile: &&Profile| profile.promise == Promise::Untried && !profile.capabilities.is_supervised;
        let Some(profile) = finding.profile.as_ref().filter(is_untried) else { return };
        let says_the_same = |it: &Server| (&it.profile.model, &it.profile.claims) == (&profile.model, &profile.claims);
        let is_new = !found.on_trial.as_deref().is_some_and(says_the_same);
        if is_new || !found.is_same {
            found.trial.take_if(|_| is_new);
            found.on_trial = Some(Arc::new(Server { kind, profile: profile.clone(), additions: Arc::default() }));
            found.is_trial_due = true;
        }
        // A trial is work, so it waits for a pause to end.
        if finding.probe != Probe::Paused && std::mem::take(&mut found.is_trial_due) {
            self.trial_is_due.notify_one();
        }
        found.trial.iter().for_each(|trial| finding.add(trial));
    }

    /// Runs each trial that falls due, and never returns.
    pub async fn keep_trying(&self) {
        let mut retry = None;
        loop {
            let _ = timeout(retry.unwrap_or(Duration::MAX), self.trial_is_due.notified()).await;
            let Some(server) = self.found.lock().on_trial.clone() else { continue };
            self.read_tokenizer(&server).await;
            let verdict = trial::run(self, server.trial()).await.unwrap_or(TrialResult::Later);
            let waited = retry.take();
            match verdict {
                TrialResult::Tried(trial) => self.conclude_trial(&server, trial),
                TrialResult::Later => retry = Some(waited.map_or(FIRST_TRIAL_RETRY, |it| LAST_TRIAL_RETRY.min(2 * it))),
                TrialResult::NeedsKey => {
                    warn!(pod = &*self.url, "A pod cannot be tried without its key. Give that as --api-key");
                }
            }
        }
    }

    pub(super) async fn read_tokenizer(&self, server: &Server) {
        let life = Some(self.found.lock()).filter(|it| it.tokenizer.is_none()).map(|it| it.life);
        if life.is_some() && !server.profile.claims.is_empty() {
            let tokenizer = trial::run(self, server.tokenizer()).await.flatten();
            let mut found = self.found.lock();
            found.tokenizer = found.tokenizer.or(tokenizer.filter(|_| life == Some(found.life)));
        }
    }

    fn conclude_trial(&self, server: &Arc<Server>, trial: Trial) {
        let mut found = self.found.lock();
        if found.on_trial.as_ref().is_none_or(|it| !Arc::ptr_eq(it, server)) {
            return;
        }
        let (pod, promise, passed) = (&*self.url, trial.promise().into_str(), Way::list(&trial.passed));
        info!(pod, promise, passed, "Pod tried");
        if !trial.closed.is_empty() {
            let closed = Way::list(&trial.closed);
            warn!(pod, promise, closed, "A pod has failed a way of continuing answers, so they take the next best");
        }
        if server.profile.capabilities.is_pool && trial.passed.contains(&Way::Calls) && !trial.passes_strict_on {
            warn!(pod, "A router may drop `strict` from tools, so calls behind it need not fit their schemas");
        }
        found.trial = Some(trial);
        self.probe_now.notify_one();
    }
}
