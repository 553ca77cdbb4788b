//! Who an answer is for, and in which form they want it.

use lastword_policy::pod::Rank;
use reqwest::header::HeaderMap;

use crate::{
    base::{
        budget::{Claim, REQUESTS},
        keys::Identity,
        telemetry::Record,
    },
    process::ticket::Tries,
};

#[derive(Clone)]
pub struct Caller {
    pub record: Record,
    /// For an engine that is called over HTTP.
    pub headers: HeaderMap,
    /// Begun if the request is being moved or taken over. A resume string in the body may say so too.
    pub rank: Rank,
    /// A gateway is about to move the answer here, and wants only its context computed.
    pub only_warm_up: bool,
    /// The answer may go on here though other weights began it.
    pub allows_new_weights: bool,
    /// It wants the resume string piece by piece.
    pub wants_resume: bool,
    /// It takes events for that, even when the answer itself is to come whole.
    pub takes_events: bool,
    /// It reads the chunks, so none need be written as JSON.
    pub translates: bool,
    /// `None` if it asks only once.
    pub tries: Option<Tries>,
}

impl Caller {
    pub fn is_trying_again(&self) -> bool {
        self.tries.as_ref().is_some_and(Tries::was_admitted)
    }

    /// For the body of its next try.
    pub fn claim(&self) -> Claim {
        claim_for(self.record.identity(), if self.is_trying_again() { Rank::Begun } else { self.rank })
    }
}

/// For a request's body.
pub fn claim_for(identity: &Identity, rank: Rank) -> Claim {
    let claim = if rank == Rank::Begun { REQUESTS.claim_for_begun_work() } else { REQUESTS.claim() };
    claim.owned_by(identity.account.as_ref().map(|account| account.memory.clone()))
}
