//! A held request waits only for what may come. It does not wait for weights that have been replaced, nor for upstreams
//! that are all broken.

use std::sync::Arc;

use super::{Command, Conclusion, Context, Key, Model, Refusal, Route, State, Time, Upstream, UpstreamId, Wait};

/// With no orchestrator to say that an upstream is gone, its port must have been closed for this long.
const GONE: Time = Time::from_secs(10);
/// Whoever owns a broken upstream has this long to take it off the list and start another.
const BROKEN: Time = Time::from_secs(2);

/// What gave an answer its tokens so far.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Author {
    pub model: Model,
    pub names: Arc<[Key]>,
    pub tokenizer: Option<Key>,
}

impl Route {
    pub(super) fn watch_hope(&mut self, cx: &mut Context) {
        if self.state != State::Held {
            return;
        }
        if let Some(broken) = self.only_broken_upstream(cx) {
            return self.end(Conclusion::Unfit(broken), cx);
        }
        let Some(author) = &self.author else { return };
        let successors = self.successors(author, cx);
        let has_same_tokenizer = |it: &&Upstream| it.tokenizer.is_some() && it.tokenizer == author.tokenizer;
        let command = if successors.is_empty() {
            return;
        } else if self.arrival.may_start_over {
            Command::StartOver
        } else if cx.limits.continues_on_new_weights && successors.iter().all(has_same_tokenizer) {
            Command::AllowNewWeights
        } else {
            return self.end(Conclusion::ModelGone, cx);
        };
        self.command(command, cx);
        (self.author, self.refused_by, self.trouble.refusals_in_pools) = (None, Vec::new(), 0);
        self.find(cx);
    }

    /// One of them, if all that may have its model are.
    fn only_broken_upstream(&self, cx: &Context) -> Option<UpstreamId> {
        let may_have = |it: &Upstream| it.listed && self.arrival.name.is_none_or(|name| it.may_have(name));
        let is_broken = |it: &Upstream| it.is_shut_out() && cx.now >= it.standing.since + BROKEN;
        let mut upstreams = cx.fleet.iter().filter(|(_, it)| may_have(it));
        upstreams.clone().all(|(_, it)| is_broken(it)).then(|| upstreams.next().map(|(id, _)| *id))?
    }

    /// The ready upstreams that have other weights under the author's name. None while its own may come back.
    fn successors<'a>(&self, author: &Author, cx: &'a Context) -> Vec<&'a Upstream> {
        let is_other = |id: UpstreamId, it: &Upstream| {
            it.model.as_ref().is_some_and(|model| *model != author.model && !it.is_pool())
                || self.refusal_by(id, it) == Some(Refusal::OtherModel)
        };
        let successors =
            cx.fleet.iter().filter(|(id, it)| it.is_ready() && it.shares(&author.names) && is_other(**id, it));
        let successors: Vec<_> = successors.map(|(_, it)| it).collect();
        let may_come_back = |(id, it): (&UpstreamId, &Upstream)| {
            let is_gone =
                it.cohort.is_none() && it.hearing.has_closed_its_port() && cx.now >= it.hearing.heard_at + GONE;
            // One that is still loading has the weights of the others from its template.
            let is_like_an_other = || {
                let is_kin = |(id, other): (&UpstreamId, &Upstream)| other.cohort == it.cohort && is_other(*id, other);
                it.model.is_none() && it.cohort.is_some() && cx.fleet.iter().any(is_kin)
            };
            it.listed && !is_other(*id, it) && !is_gone && !is_like_an_other()
        };
        if cx.fleet.iter().any(may_come_back) { Vec::new() } else { successors }
    }

    pub(super) fn waits_for(&self) -> Option<Wait> {
        Some(match self.state {
            State::Held if self.trouble.strikes.is_suspect() => Wait::Trial,
            State::Held if self.is_queued => Wait::Room,
            State::Held if self.author.is_some() => Wait::Weights,
            State::Held => Wait::Upstream,
            _ => return None,
        })
    }
}
