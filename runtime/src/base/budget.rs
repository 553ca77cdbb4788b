//! Bounds on the memory that requests hold together. Bytes count until they are freed.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use bytes::Bytes;

/// Bodies, and the prompts made from them, from their first byte to the end of their request.
pub static REQUESTS: Budget = Budget::new(256 << 20);
/// What the gateway has read from pods and not yet passed on.
pub static RESPONSES: Budget = Budget::new(512 << 20);
/// What relays keep of running answers, so that each can go on elsewhere.
pub static CHECKPOINTS: Budget = Budget::new(512 << 20);
/// This much of each claim is not counted, so that large ones cannot lock ordinary ones out.
const FREE_BYTES: usize = 64 << 10;

pub struct Budget {
    limit: usize,
    used: AtomicUsize,
}

/// A share of a budget. Dropping it gives the share back.
pub struct Claim {
    budget: &'static Budget,
    limit: usize,
    counted: usize,
    /// What all the claims of its owner count.
    owners: Option<Arc<AtomicUsize>>,
}

#[derive(Debug)]
pub struct OverBudget;

impl Budget {
    const fn new(limit: usize) -> Self {
        Self { limit, used: AtomicUsize::new(0) }
    }

    pub fn claim(&'static self) -> Claim {
        Claim { budget: self, limit: self.limit, counted: 0, owners: None }
    }

    /// It may go on where new work has filled the budget, up to half as much again.
    pub fn claim_for_begun_work(&'static self) -> Claim {
        Claim { budget: self, limit: self.limit / 2 * 3, counted: 0, owners: None }
    }
}

impl Claim {
    /// An owner that holds under an eighth of the budget may go a quarter further, so that no other can lock it out.
    pub fn owned_by(mut self, owners: Option<Arc<AtomicUsize>>) -> Self {
        debug_assert_eq!(self.counted, 0);
        self.owners = owners;
        self
    }

    pub fn resize(&mut self, bytes: usize) -> Result<(), OverBudget> {
        let (old, new) = (self.counted, bytes.saturating_sub(FREE_BYTES));
        if new != old {
            let is_modest =
                self.owners.as_ref().is_some_and(|it| it.load(Relaxed) - old + new <= self.budget.limit / 8);
            let limit = if is_modest { self.limit + self.budget.limit / 4 } else { self.limit };
            let fits = |used: usize| Some(used - old + new).filter(|&total| new < old || total <= limit);
            self.budget.used.fetch_update(Relaxed, Relaxed, fits).map_err(|_| OverBudget)?;
            self.owners.iter().for_each(|owners| _ = owners.fetch_add(new.wrapping_sub(old), Relaxed));
            self.counted = new;
        }
        Ok(())
    }

    /// The claim then lasts until the last slice of the result is dropped.
    pub fn attach(self, bytes: Bytes) -> Bytes {
        Arc::new(self).share_with(bytes)
    }

    /// The same, for a claim that has other holders too.
    pub fn share_with(self: Arc<Self>, bytes: Bytes) -> Bytes {
        struct Claimed(Bytes, #[expect(dead_code, reason = "held to be dropped")] Arc<Claim>);
        impl AsRef<[u8]> for Claimed {
            fn as_ref(&self) -> &[u8] {
                &self.0
            }
        }
        Bytes::from_owner(Claimed(bytes, self))
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.resize(0).expect("a claim may always shrink");
    }
}
