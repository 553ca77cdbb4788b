//! Sends a conversation back to the upstream that has its start cached.
//!
//! Each conversation ranks the upstreams by a hash of itself and their address (rendezvous hashing). So gateways agree
//! with no shared state, and an upstream that comes or goes disturbs only its own share. The first that is not much
//! fuller than the rest is taken.

use lastword_protocol::mix;

use super::{Key, Upstream, UpstreamId};

/// An upstream is much fuller once it has this many times its share of the load, and a few requests more. Without the
/// few, chance alone would turn many away from a small fleet.
const TIMES_ITS_SHARE: f64 = 1.25;
const A_FEW: f64 = 3.0;

pub fn home(conversation: Key, upstreams: &[(UpstreamId, &Upstream)]) -> Option<UpstreamId> {
    let total = |part: fn(&Upstream) -> usize| upstreams.iter().map(|(_, it)| part(it) as f64).sum::<f64>();
    let fullness = total(Upstream::load) / total(Upstream::places);
    let has_room = |upstream: &Upstream| upstream.fullness() < 1.0;
    let any_has_room = upstreams.iter().any(|(_, upstream)| has_room(upstream));
    let will_do = |upstream: &Upstream| {
        let limit = TIMES_ITS_SHARE * fullness * upstream.places() as f64 + A_FEW;
        (upstream.load() as f64) < limit && (has_room(upstream) || !any_has_room)
    };
    let fit = upstreams.iter().filter(|(_, upstream)| will_do(upstream));
    fit.max_by_key(|(_, upstream)| mix(conversation ^ upstream.address)).map(|(id, _)| *id)
}
