//! Starts an upstream's trial generations, compares it with its peers, and tells the router the verdict.

use std::sync::Arc;

use lastword_policy::route::{Event, Fitness, Probe, Time, UpstreamId};
use tokio::task::JoinHandle;
use tracing::{error, info, warn};

use super::Dispatcher;
use crate::{
    base::{
        fitness::{Flaw, Report},
        resume::weights::Signature,
    },
    relay::{
        Endpoint,
        checkup::{self, Circumstances},
    },
};

/// Its peers change too.
const COMPARE_EVERY: Time = Time::from_secs(10);

pub struct Examiner {
    dispatcher: Arc<Dispatcher>,
    id: UpstreamId,
    endpoint: Arc<Endpoint>,
    trial: Option<JoinHandle<()>>,
    /// What was last compared with its peers, and when.
    compared: (Option<Signature>, Time),
    told: Report,
    token_at: Option<Time>,
}

impl Examiner {
    pub fn new(dispatcher: Arc<Dispatcher>, id: UpstreamId, endpoint: Arc<Endpoint>) -> Self {
        Self {
            dispatcher,
            id,
            endpoint,
            trial: None,
            compared: Default::default(),
            told: Report::default(),
            token_at: None,
        }
    }

    /// Tells the router of a probe and of the verdict, in the order in which the upstream never looks fitter than it is.
    pub fn tell(&mut self, probe: Probe) {
        let (is_ready, probed) = (matches!(probe, Probe::Ready { .. }), Event::Probed(self.id, probe));
        let now = self.dispatcher.epoch.elapsed();
        self.compare(now);
        let judged = self.verdict();
        let events = if is_ready { [judged, Some(probed)] } else { [Some(probed), judged] };
        events.into_iter().flatten().for_each(|event| self.dispatcher.feed(event));
        let is_free = self.trial.as_ref().is_none_or(JoinHandle::is_finished);
        let token_at = self.dispatcher.view(self.id).and_then(|view| view.token_at);
        let has_streamed = std::mem::replace(&mut self.token_at, token_at) != token_at;
        if is_ready && is_free && self.endpoint.is_due(has_streamed, now) {
            self.trial = Some(actix::spawn(self.dispatcher.clone().examine(self.id, self.endpoint.clone())));
        }
    }

    fn compare(&mut self, now: Time) {
        let computes = self.endpoint.computes();
        if computes != self.compared.0 || now >= self.compared.1 + COMPARE_EVERY {
            let odd_one_out = |own| checkup::odd_one_out(own, &self.dispatcher.kin_of(self.id, &self.endpoint));
            self.endpoint.set_difference(computes.as_ref().and_then(odd_one_out));
            self.compared = (computes, now);
        }
    }

    /// `None` if the router has it already.
    fn verdict(&mut self) -> Option<Event> {
        let (report, pod) = (self.endpoint.report(), &*self.endpoint.url);
        let was = std::mem::replace(&mut self.told, report.clone());
        if report.fitness > Fitness::Untried && report.fitness != was.fitness {
            self.dispatcher.metrics.trials_failed.inc();
            error!(pod, fitness = report.fitness.into_str(), cause = report.cause, "Pod failed its trial");
        } else if report.fitness == Fitness::Sound
            && was.fitness > Fitness::Untried
            && self.endpoint.computes().is_some()
        {
            info!(pod, "Pod passed its trial again");
        }
        let signatures = was.weights.signature.as_ref().zip(report.weights.signature.as_ref());
        if signatures.is_some_and(|(was, now)| !was.agrees(now)) {
            warn!(pod, "A pod computes otherwise than it did, and is taken to have new weights");
        }
        (report != was).then_some(Event::Judged(self.id, report.fitness, report.tokenizer))
    }
}

impl Drop for Examiner {
    fn drop(&mut self) {
        self.trial.iter().for_each(JoinHandle::abort);
    }
}

impl Dispatcher {
    async fn examine(self: Arc<Self>, id: UpstreamId, endpoint: Arc<Endpoint>) {
        let Some(examined) = endpoint.examine_fitness(&self.metrics.trial_tokens).await else { return };
        let Some(view) = self.view(id) else { return };
        if examined.outcome.flaw == Some(Flaw::Untriable) {
            info!(pod = &*endpoint.url, "A pod gets no trial generation");
        }
        let has_changed =
            examined.outcome.signature != endpoint.weights().cell.get().and_then(|it| it.signature.clone());
        let peers = if has_changed { self.namesakes_of(id, &endpoint) } else { Vec::new() };
        let circumstances = Circumstances {
            now: self.epoch.elapsed(),
            signs: (view.worked_at, view.token_at),
            is_busy: view.attempts > 0 || view.load > 0,
            files: examined.files,
            peers: peers.into_iter().filter_map(|(_, peer)| peer.computes()).collect(),
            is_owner: self.hints.is_only_caller,
        };
        endpoint.judge(examined, &circumstances);
    }

    /// The other upstreams that say they have the same model.
    fn namesakes_of(&self, id: UpstreamId, endpoint: &Endpoint) -> Vec<(UpstreamId, Arc<Endpoint>)> {
        let model_of = |endpoint: &Endpoint| endpoint.server().map(|it| it.profile.model.clone());
        let (own, mut all) = (model_of(endpoint), Vec::from_iter(self.shared.lock().endpoints.clone()));
        all.retain(|(other, peer)| *other != id && model_of(peer) == own);
        all
    }

    /// What those compute that should have the very same weights: by their template, and by their files.
    fn kin_of(&self, id: UpstreamId, endpoint: &Endpoint) -> Vec<Signature> {
        let marks_of = |id, endpoint: &Endpoint| {
            let cohort = self.shared.lock().listings.get(&id).and_then(|it| it.cohort);
            (cohort, endpoint.weights().cell.get().and_then(|it| it.files))
        };
        let own = Some(marks_of(id, endpoint)).filter(|it| *it != (None, None));
        let kin = self.namesakes_of(id, endpoint).into_iter().filter(|(id, peer)| own == Some(marks_of(*id, peer)));
        kin.filter_map(|(_, peer)| peer.computes()).collect()
    }
}
