//! Finds stop strings in text that comes in pieces, and holds back what may be the start of one.

#[derive(Default)]
pub struct StopScanner {
    held: String,
}

impl StopScanner {
    /// Returns the text that is safe to send, and the index of the stop string that was met.
    pub fn push(&mut self, text: &str, stops: &[String], keep_stop: bool) -> (String, Option<usize>) {
        self.held.push_str(text);
        let found = stops.iter().enumerate().filter_map(|(index, stop)| {
            let start = self.held.find(stop.as_str())?;
            Some((start + stop.len(), start, index))
        });
        // The one that ends first, so that the result does not depend on where tokens happen to end.
        if let Some((end, start, index)) = found.min() {
            self.held.truncate(if keep_stop { end } else { start });
            return (self.flush(), Some(index));
        }
        let may_begin_one = |&at: &usize| stops.iter().any(|stop| stop.starts_with(&self.held[at..]));
        let safe = self.held.char_indices().map(|(at, _)| at).find(may_begin_one).unwrap_or(self.held.len());
        let held = self.held.split_off(safe);
        (std::mem::replace(&mut self.held, held), None)
    }

    pub fn flush(&mut self) -> String {
        std::mem::take(&mut self.held)
    }
}
