//! What an operator sees of the upstreams and of held requests, and how they take an upstream out.

use lastword_policy::route::{Event, Fitness, Health, RequestId, UpstreamId, View, Wait};

use super::{Dispatcher, Shared};
use crate::{base::fitness::Report, process::board::Fleet, process::status::PodStatus, relay::Endpoint};

impl Dispatcher {
    /// `None` once the router has forgotten it.
    pub(super) fn status_of(&self, id: UpstreamId, endpoint: &Endpoint, names: Vec<String>) -> Option<PodStatus> {
        let (server, report, (errors, last_error)) = (endpoint.server(), endpoint.report(), endpoint.errors());
        let (shared, profile) = (self.shared.lock(), server.as_ref().map(|it| &it.profile));
        let (view, listing) = (shared.router.view(id)?, shared.listings.get(&id));
        let fitness = if view.keeps_failing { view.fitness.max(Fitness::Doubted) } else { view.fitness };
        let fitness = if server.is_none() { fitness.max(Fitness::Untried) } else { fitness };
        Some(PodStatus {
            url: endpoint.url.to_string(),
            name: listing.and_then(|it| it.name.clone()),
            node: listing.and_then(|it| it.node.clone()),
            health: view.health.into_str().into(),
            fitness: fitness.into_str().into(),
            taken_out: view.is_taken_out,
            reason: shared.reason(id),
            running: view.attempts,
            load: view.load,
            errors,
            last_error,
            names,
            engine: profile.map(|it| format!("{}{}", it.engine, if it.capabilities.is_pool { " (pool)" } else { "" })),
            promise: profile.map(|it| it.promise),
            passed: profile.map(|it| it.trial.passed.clone()).unwrap_or_default(),
            closed: profile.map(|it| it.trial.closed.clone()).unwrap_or_default(),
            model: profile.map(|it| it.model.to_string()),
            version: profile.map(|it| format!("{:.200}", it.label)).filter(|it| !it.is_empty()),
            files: report.weights.files.map(hex::encode),
        })
    }

    pub(super) fn show(&self, id: UpstreamId, status: Option<PodStatus>) {
        self.board.set_upstream(id, status);
    }
}

impl Fleet for Dispatcher {
    fn waits_for(&self, request: RequestId) -> Option<Wait> {
        self.shared.lock().router.waits_for(request)
    }

    fn view(&self, upstream: UpstreamId) -> Option<View> {
        Dispatcher::view(self, upstream)
    }

    fn fittest(&self) -> Option<Report> {
        let endpoints = Vec::from_iter(self.shared.lock().endpoints.values().cloned());
        let reports = endpoints.iter().filter(|it| it.server().is_some()).map(|it| it.report());
        reports.filter(|it| it.fitness != Fitness::Untried).min_by_key(|it| it.fitness)
    }

    fn take_out(&self, url: &str, is_out: bool) {
        let mut shared = self.shared.lock();
        let Some(&id) = shared.listed.get(url) else { return };
        self.board.update_upstream(id, |status| status.taken_out = is_out);
        self.feed_locked(&mut shared, Event::TakenOut(id, is_out));
    }
}

impl Shared {
    /// Why an upstream has the health that it has.
    pub(super) fn reason(&self, id: UpstreamId) -> String {
        let (view, endpoint) = (self.router.view(id), &self.endpoints[&id]);
        match (view, endpoint.report().cause) {
            (Some(View { is_taken_out: true, .. }), _) => "it has been taken out by hand".into(),
            (_, Some(cause)) => cause,
            (Some(View { health: Health::Leaving, is_withdrawn: true, .. }), _) => {
                "it is terminating, is not ready in Kubernetes, or has been taken out of service".into()
            }
            (Some(View { keeps_failing: true, .. }), _) => "it fails one request after another".into(),
            (Some(View { health: Health::Ready, .. }), _) if endpoint.is_late() => {
                "it is responding, though late for its probes".into()
            }
            (Some(View { health: Health::Paused, .. }), _) => "it has been paused, or put to sleep".into(),
            (Some(View { health: Health::Unready, fitness: Fitness::Untried, .. }), _)
                if !endpoint.refuses_connections() =>
            {
                "its trial generation has not ended".into()
            }
            _ => endpoint.reason(),
        }
    }
}
