//! Reads the whole response of a call that is passed on as it is.

use lastword_policy::route::{CallKind, ResponseEnd};

use super::{Call, Decoded, Profile, Response, kinds::lastword};

/// As engines write it. Inside a JSON string its quotes would be escaped.
const ABORTED: &[u8] = br#""finish_reason":"abort""#;

pub fn read_passed(server: &Profile, call: &Call, response: Response) -> Decoded {
    // `wrap` has made these tests.
    let may_repeat = call.kind == CallKind::Repeatable && !server.capabilities.is_supervised;
    if may_repeat && memchr::memmem::find(&response.body, ABORTED).is_some() {
        return Decoded::aborted();
    }
    match response.status.as_u16() {
        ..400 => Decoded::Whole(response),
        500.. if may_repeat => response.failed(ResponseEnd::Interrupted),
        _ => match response.refused() {
            // Any other 503 than its own may come after the call has run.
            Decoded::Failed(_, failure) if server.capabilities.is_supervised && lastword::is_not_admitted(&failure) => {
                Decoded::Failed(ResponseEnd::Unreachable, failure)
            }
            refused => refused,
        },
    }
}
