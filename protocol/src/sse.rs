//! Reads server-sent events, for the gateway and for the tools that measure it.
//!
//! `sseer` parses the lines. Its own events would not do: they drop the fields that the resume protocol adds.

use bytes::{Bytes, BytesMut};
use sseer::parser::{RawEventLineOwned as Line, parse_line_from_buffer};

const LARGE_BYTES: usize = 4096;

#[derive(Default)]
pub struct Reader {
    unread: BytesMut,
    /// How much of `unread` is known to hold no end of a line.
    scanned: usize,
    /// The lines of the event that is not whole yet.
    event: Event,
    has_had_large_event: bool,
}

/// An event that came whole. Comments are left out.
#[derive(Debug, Default, PartialEq)]
pub struct Event {
    /// Names and values, in order.
    pub fields: Vec<(Bytes, Bytes)>,
    size: usize,
}

impl Reader {
    pub fn push(&mut self, bytes: &[u8]) {
        self.unread.extend_from_slice(bytes);
    }

    pub fn next_event(&mut self) -> Option<Event> {
        loop {
            let Some(line) = parse_line_from_buffer(&mut self.unread, &mut self.scanned) else {
                // The room that a large event took is not kept for the rest of the stream.
                if std::mem::take(&mut self.has_had_large_event) {
                    self.unread = self.unread[..].into();
                }
                return None;
            };
            match line {
                Line::Comment => {}
                Line::Empty if self.event.fields.is_empty() => {}
                Line::Empty => {
                    self.has_had_large_event |= self.event.size > LARGE_BYTES;
                    return Some(std::mem::take(&mut self.event));
                }
                Line::Field { field_name, field_value } => self.event.add(field_name, field_value.unwrap_or_default()),
            }
        }
    }

    /// The memory that is held for events which have not been taken.
    pub fn buffered(&self) -> usize {
        self.unread.len() + self.event.size
    }
}

impl Event {
    fn add(&mut self, name: Bytes, value: Bytes) {
        self.size += size_of::<(Bytes, Bytes)>() + name.len() + value.len();
        self.fields.push((name, value));
    }

    /// A field that is given on several lines has them joined by newlines.
    pub fn get(&self, name: &str) -> Option<Bytes> {
        let mut lines = self.fields.iter().filter(|field| field.0 == name).map(|field| &field.1);
        let (first, rest) = (lines.next()?, lines.collect::<Vec<_>>());
        if rest.is_empty() {
            return Some(first.clone());
        }
        Some([first].into_iter().chain(rest).map(AsRef::as_ref).collect::<Vec<&[u8]>>().join(&b'\n').into())
    }

    pub fn size(&self) -> usize {
        self.size
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn events_are_the_same_whatever_ends_their_lines_and_wherever_the_bytes_are_cut() {
        let clean = ": hello\n\nresume: .AB\ndata: {\ndata:}\n\ndata: [DONE]\n\ndata: half";
        for text in [clean.to_owned(), clean.replace('\n', "\r\n"), clean.replace('\n', "\r")] {
            for size in 1..text.len() {
                let (mut reader, mut events) = (Reader::default(), Vec::new());
                for piece in text.as_bytes().chunks(size) {
                    reader.push(piece);
                    events.extend(std::iter::from_fn(|| reader.next_event()));
                }
                let fields: Vec<_> = events.iter().map(|event| (event.get("resume"), event.get("data"))).collect();
                assert_eq!(fields, [(Some(".AB".into()), Some("{\n}".into())), (None, Some("[DONE]".into()))]);
                assert_eq!(reader.buffered(), "data: half".len());
            }
        }
    }
}
