//! A step's integers, laid out in one buffer so that a single copy takes them to the device.

use std::ops::Range;

use lastword_worker::{
    BLOCK,
    backend::{Chunk, Input},
};
use tch::Tensor;

/// Three columns with a value for each row, then the block tables. A row is one token.
pub struct Layout {
    pub values: Vec<i32>,
    pub rows: usize,
    pub spans: Vec<Span>,
    /// The rows whose logits are needed.
    pub wanted: Vec<i32>,
}

#[derive(Clone, Copy)]
pub enum Column {
    /// `-1 - i` stands for the token that the previous step drew at index `i`.
    Token,
    Position,
    /// Where the row's key and value are stored.
    Slot,
}
pub const COLUMNS: usize = 3;

/// The rows of one sequence.
#[derive(Clone)]
pub struct Span {
    pub rows: Range<usize>,
    pub position: usize,
    /// Where in the buffer its block table lies.
    pub table: Range<usize>,
}

impl Span {
    /// The length of the sequence once these rows are stored.
    pub fn context(&self) -> usize {
        self.position + self.rows.len()
    }

    /// The earliest position that its first row attends to.
    pub fn first_seen(&self, window: Option<usize>) -> usize {
        window.map_or(0, |window| (self.position + 1).saturating_sub(window))
    }
}

impl Layout {
    pub fn new<'a>(chunks: impl Iterator<Item = &'a Chunk<'a>> + Clone) -> Self {
        let rows = chunks.clone().map(Chunk::token_count).sum();
        let mut layout = Self { values: vec![0; COLUMNS * rows], rows, spans: Vec::new(), wanted: Vec::new() };
        let mut first = 0;
        for chunk in chunks {
            let (count, table) = (chunk.token_count(), layout.values.len());
            let blocks = &chunk.blocks[..(chunk.position + count).div_ceil(BLOCK)];
            layout.values.extend(blocks.iter().map(|&block| block as i32));
            for offset in 0..count {
                let token = match chunk.input {
                    Input::Tokens(tokens) => tokens[offset] as i32,
                    Input::Drawn(at) => -1 - at as i32,
                };
                let position = chunk.position + offset;
                let row = [token, position as i32, chunk.slot(position) as i32];
                for (column, value) in row.into_iter().enumerate() {
                    layout.values[column * rows + first + offset] = value;
                }
            }
            let table = table..table + blocks.len();
            layout.spans.push(Span { rows: first..first + count, position: chunk.position, table });
            first += count;
            layout.wanted.extend((first - chunk.draws.len()) as i32..first as i32);
        }
        layout
    }

    pub fn column(&self, column: Column) -> &[i32] {
        &self.values[column as usize * self.rows..][..self.rows]
    }

    pub fn table(&self, span: &Span) -> &[i32] {
        &self.values[span.table.clone()]
    }

    /// The slot of every position of the span's sequence.
    pub fn slots(&self, span: &Span) -> impl Iterator<Item = i32> {
        let slots = self.table(span).iter().flat_map(|block| block * BLOCK as i32..(block + 1) * BLOCK as i32);
        slots.take(span.context())
    }
}

/// A layout and its copy on the device.
pub struct Batch {
    pub layout: Layout,
    pub values: Tensor,
    /// `None` when every row is wanted.
    pub wanted: Option<Tensor>,
}

impl Batch {
    pub fn new(layout: Layout, upload: impl Fn(&[i32]) -> Tensor) -> Self {
        let wanted = (layout.wanted.len() != layout.rows).then(|| upload(&layout.wanted));
        Self { values: upload(&layout.values), wanted, layout }
    }

    pub fn column(&self, column: Column) -> Tensor {
        self.values.narrow(0, (column as usize * self.layout.rows) as i64, self.layout.rows as i64)
    }

    pub fn table(&self, span: &Span) -> Tensor {
        self.values.narrow(0, span.table.start as i64, span.table.len() as i64)
    }
}
