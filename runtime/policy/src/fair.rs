//! Shares a queue among those who hold keys. Each has a line of its own, and the lines take turns.

use std::collections::BTreeSet;

/// Ids rise with arrival, which is the order of a line.
pub type RequestId = u64;
/// A hash of a key's name. It is 0 for every request that no key was checked for.
pub type Owner = u64;

/// One that is forgotten counts as having waited longest, which it has.
const REMEMBERED: usize = 1024;

/// Owners in the order of their last turns.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Turns(Vec<Owner>);

/// Requests that wait: by class, by owner, and then the oldest first.
pub type Lines<Class> = BTreeSet<(Class, Owner, RequestId)>;

impl Turns {
    /// Those that wait in this class. The first is the one whose last turn is longest ago.
    pub fn order<Class: Copy + Ord>(&self, lines: &Lines<Class>, class: Class) -> Vec<Owner> {
        let first_from = |owner| Some(lines.range((class, owner, 0)..).next().filter(|it| it.0 == class)?.1);
        let mut owners = Vec::from_iter(std::iter::successors(first_from(0), |last| first_from(last.checked_add(1)?)));
        owners.sort_by_cached_key(|owner| self.0.iter().position(|it| it == owner));
        owners
    }

    pub fn note(&mut self, owner: Owner) {
        // With no keys there is nothing to remember.
        if owner != 0 || !self.0.is_empty() {
            self.0.retain(|it| *it != owner);
            self.0.drain(..self.0.len().saturating_sub(REMEMBERED));
            self.0.push(owner);
        }
    }
}

/// The oldest in an owner's line whose id is at least `from`.
pub fn first_in<Class: Copy + Ord>(
    lines: &Lines<Class>,
    class: Class,
    owner: Owner,
    from: RequestId,
) -> Option<RequestId> {
    lines.range((class, owner, from)..=(class, owner, RequestId::MAX)).next().map(|it| it.2)
}
