//! Finds stop strings in text that comes in pieces, and holds back what may be the start of one.
//!
//! This is Knuth, Morris and Pratt's search, so a byte costs the same however long the strings are. One thread does
//! this for every stream.

pub struct StopString {
    pub text: String,
    /// For each start of the text, by its last index, the length of the longest shorter start that it ends with.
    borders: Vec<u32>,
}

#[derive(Default)]
pub struct StopScanner {
    held: String,
    /// For each stop string, how many of its first bytes the text so far ends with.
    matched: Vec<u32>,
}

impl StopString {
    /// The text must not be empty.
    pub fn new(text: String) -> Self {
        let mut stop = Self { borders: vec![0], text };
        for at in 1..stop.text.len() {
            stop.borders.push(stop.advance(stop.borders[at - 1], stop.text.as_bytes()[at]));
        }
        stop
    }

    pub fn bytes(&self) -> usize {
        self.text.len() + size_of_val(&self.borders[..])
    }

    fn advance(&self, mut matched: u32, byte: u8) -> u32 {
        let is_next = |matched: u32| self.text.as_bytes()[matched as usize] == byte;
        while matched > 0 && !is_next(matched) {
            matched = self.borders[matched as usize - 1];
        }
        matched + u32::from(is_next(matched))
    }
}

impl StopScanner {
    /// Returns the text that is safe to send, and the index of the stop string that was met.
    pub fn push(&mut self, text: &str, stops: &[StopString], keep_stop: bool) -> (String, Option<usize>) {
        self.matched.resize(stops.len(), 0);
        let before = self.held.len();
        self.held.push_str(text);
        // The one that ends first, so that the result does not depend on where tokens happen to end.
        for (end, byte) in (before + 1..).zip(text.bytes()) {
            for (matched, stop) in self.matched.iter_mut().zip(stops) {
                *matched = stop.advance(*matched, byte);
            }
            let met = (0..stops.len()).filter(|&index| self.matched[index] as usize == stops[index].text.len());
            if let Some((start, index)) = met.map(|index| (end - stops[index].text.len(), index)).min() {
                self.held.truncate(if keep_stop { end } else { start });
                return (self.flush(), Some(index));
            }
        }
        let safe = self.held.len() - self.matched.iter().max().map_or(0, |&longest| longest as usize);
        (self.held.drain(..safe).collect(), None)
    }

    pub fn flush(&mut self) -> String {
        self.matched.clear();
        std::mem::take(&mut self.held)
    }
}
