//! Deals a step's decode attention out to a fixed number of thread blocks, by tokens.
//!
//! So a step's time follows the batch's total context and not its longest row, and one grid suits every batch, which a
//! graph needs.

use lastword_worker::BLOCK;

use super::source::ATTEND_THREADS;
use crate::batch::Span;

/// The tokens that a thread block reads in one pass, a page for each warp. A part of one takes as long as a whole one.
pub const PASS: usize = ATTEND_THREADS / 32 * BLOCK;
/// `Segment` in `attention.cu`: the row, where its block table begins, and a range of positions.
const SEGMENT_WORDS: usize = 4;

/// The sizes of a work list. They fix where its three parts lie: the segments, then each share's first segment, then
/// each row's. Both of those end with the number of segments.
#[derive(Clone, Copy)]
pub struct WorkList {
    pub shares: usize,
    pub rows: usize,
}

impl WorkList {
    /// A segment ends only where a row or a share does.
    pub fn max_segments(self) -> usize {
        self.shares + self.rows
    }

    pub fn shares_at(self) -> usize {
        SEGMENT_WORDS * self.max_segments()
    }

    pub fn rows_at(self) -> usize {
        self.shares_at() + self.shares + 1
    }

    /// Rounded up, so that the segments of a list that follows this one are aligned too.
    pub fn words(self) -> usize {
        (self.rows_at() + self.rows + 1).next_multiple_of(SEGMENT_WORDS)
    }

    /// Each span is one row.
    pub fn write(self, spans: &[Span], window: Option<usize>) -> Vec<i32> {
        let first_page = |span: &Span| span.first_seen(window) / BLOCK * BLOCK;
        let passes: usize = spans.iter().map(|span| (span.context() - first_page(span)).div_ceil(PASS)).sum();
        let (mut words, mut shares, mut rows) = (Vec::with_capacity(self.words()), Vec::new(), Vec::new());
        // The passes that the latest share can still take.
        let mut room = 0;
        for (row, span) in spans.iter().enumerate() {
            rows.push(words.len() / SEGMENT_WORDS);
            let mut start = first_page(span);
            while start < span.context() {
                while room == 0 {
                    room = passes * (shares.len() + 1) / self.shares - passes * shares.len() / self.shares;
                    shares.push(words.len() / SEGMENT_WORDS);
                }
                let end = span.context().min(start + room * PASS);
                words.extend([row, span.table.start, start.max(span.first_seen(window)), end]);
                room -= (end - start).div_ceil(PASS);
                start = end;
            }
        }
        let segments = words.len() / SEGMENT_WORDS;
        shares.resize(self.shares + 1, segments);
        rows.push(segments);
        words.resize(self.shares_at(), 0);
        words.extend(shares.into_iter().chain(rows));
        words.resize(self.words(), 0);
        words.into_iter().map(|word| word as i32).collect()
    }
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, option, prelude::*, test_runner::RngSeed};

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn every_token_is_dealt_once_and_shares_differ_by_at_most_one_pass(
            contexts in vec(prop_oneof![1..200usize, 1..40_000usize], 1..80),
            shares in 1..600usize,
            window in option::of(1..5000usize),
        ) {
            let span = |(row, context): (usize, &usize)| Span { rows: row..row + 1, position: context - 1, table: 0..0 };
            let spans: Vec<_> = contexts.iter().enumerate().map(span).collect();
            let list = WorkList { shares, rows: spans.len() };
            let words: Vec<usize> = list.write(&spans, window).into_iter().map(|word| word as usize).collect();
            let segments = words[..list.shares_at()].as_chunks::<SEGMENT_WORDS>().0;
            let (shares, rows) = (&words[list.shares_at()..list.rows_at()], &words[list.rows_at()..][..=spans.len()]);

            for (row, span) in spans.iter().enumerate() {
                let mut next = span.first_seen(window);
                for &[of, _, begin, end] in &segments[rows[row]..rows[row + 1]] {
                    prop_assert!(of == row && begin == next && begin < end);
                    next = end;
                }
                prop_assert_eq!(next, span.context());
            }
            prop_assert_eq!((shares[0], shares.last()), (0, rows.last()));
            let passes = |&[_, _, begin, end]: &[usize; 4]| (end - begin / BLOCK * BLOCK).div_ceil(PASS);
            let work: Vec<usize> = shares.windows(2).map(|at| segments[at[0]..at[1]].iter().map(passes).sum()).collect();
            prop_assert!(work.iter().max().unwrap() - work.iter().min().unwrap() <= 1);
        }
    }
}
