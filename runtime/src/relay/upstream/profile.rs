//! What is known of a server: by its probes, and by its trial.

use std::{collections::BTreeMap, sync::Arc};

use lastword_policy::route::{Capabilities, Key, Model, Probe, Rung};
use serde_json::Value;

use super::{Call, Promise, Trial, Way, Ways, key_of};
use crate::base::{fitness::Report, resume::Digest};

pub struct Finding {
    pub probe: Probe,
    /// Of a server that is ready, or paused.
    pub profile: Option<Profile>,
    /// What a server of ours says of a trial that has kept it from starting.
    pub failed_trial: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Profile {
    pub engine: String,
    pub promise: Promise,
    pub capabilities: Capabilities,
    /// It is `lastword serve`, so its `/generate` is a generation, and it sets no header that we would not.
    pub has_our_routes: bool,
    /// It answers whatever the model is called.
    pub takes_any_name: bool,
    pub model: Model,
    /// By its list of models alone. Resume strings that users have stored may know it so.
    pub listed_model: Model,
    /// The hub id, folder or file that it says its weights came from.
    pub source: Option<String>,
    /// The model's version in words.
    pub label: String,
    /// Its plug-in's fingerprint of them.
    pub files: Option<Digest>,
    /// A server of ours tries itself.
    pub report: Option<Arc<Report>>,
    /// What requests may call it, and its adapters. Empty if it does not say.
    pub names: Vec<String>,
    /// Where each LoRA adapter was loaded from, by its name.
    pub adapters: BTreeMap<String, String>,
    /// It would not list its models without a key, so one model may pass for another.
    pub hides_models: bool,
    /// It generates no text, and may crash if it is asked to.
    pub only_embeds: bool,
    /// A token that its parser holds back gives no chunk.
    pub hides_tokens: bool,
    /// The ways that it may have, by what it says of itself.
    pub claims: Ways,
    /// Empty while its promise is `Untried`.
    pub trial: Trial,
}

impl Profile {
    /// A way that has not been tried yet may be taken, since each continuation is checked as it begins.
    pub fn may(&self, way: Way) -> bool {
        self.claims.contains(&way) && !self.trial.failed.contains(&way)
    }

    /// What a request gives to get the model itself, and no adapter.
    pub fn base_name(&self) -> Option<&str> {
        self.names.iter().find(|name| !self.adapters.contains_key(*name)).map(String::as_str)
    }

    pub(super) fn claim(&mut self, ways: impl IntoIterator<Item = Way>) {
        self.claims.extend(ways);
        self.promise = Promise::Untried;
    }

    pub(super) fn blank_for(&self, call: &Call) -> Option<&Value> {
        let blank = if call.features.is_chat { &self.trial.chat_blank } else { &self.trial.completion_blank };
        blank.as_deref().filter(|_| self.promise != Promise::Replay)
    }

    fn rung(&self) -> Rung {
        match self.promise {
            _ if self.may(Way::Output) => Rung::Output,
            Promise::Continue | Promise::Untried => Rung::Prompt,
            Promise::ContinuePlainText => Rung::PromptForText,
            Promise::Replay | Promise::Drain => Rung::Replay,
        }
    }
}

impl Finding {
    pub fn unready(probe: Probe) -> Self {
        Self { probe, profile: None, failed_trial: None }
    }

    pub(super) fn ready(profile: Profile, load: usize, capacity: usize, steps: u64) -> Self {
        let probe = Probe::Ready {
            model: profile.model.clone(),
            names: sorted_keys(&profile.names),
            load,
            capacity,
            steps,
            capabilities: profile.capabilities,
            rung: profile.rung(),
            hides_tokens: profile.hides_tokens,
        };
        Self { probe, profile: Some(profile), failed_trial: None }
    }

    pub(super) fn paused_if(self, is_paused: bool) -> Self {
        if is_paused { Self { probe: Probe::Paused, ..self } } else { self }
    }

    pub fn add(&mut self, trial: &Trial) {
        let Some(profile) = &mut self.profile else { return };
        (profile.promise, profile.trial) = (trial.promise(), trial.clone());
        if let Probe::Ready { rung, .. } = &mut self.probe {
            *rung = profile.rung();
        }
    }
}

pub fn sorted_keys(names: &[String]) -> Arc<[Key]> {
    let mut keys: Vec<_> = names.iter().map(key_of).collect();
    keys.sort_unstable();
    keys.into()
}
