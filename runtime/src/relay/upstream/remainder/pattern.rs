//! What is left of a regular expression after some text: its Brzozowski derivative.

use std::fmt::Write;

use regex_syntax::hir::{Class, ClassUnicode, ClassUnicodeRange, Hir, HirKind, Look, Repetition};

use super::Format;

/// The pattern is a client's, and some grow with each character. Past this many steps it is given up.
const MAX_STEPS: usize = 1 << 20;
const MAX_BYTES: usize = 1 << 16;
const MAX_DEPTH: u32 = 64;

#[derive(Clone)]
pub struct Pattern(Hir);

impl Pattern {
    /// It must match the whole text, as in the engines.
    pub fn parse(pattern: &str) -> Option<Self> {
        let mut parser = regex_syntax::ParserBuilder::new().nest_limit(MAX_DEPTH).build();
        let parsed = parser.parse(&with_ascii_classes(pattern.get(..MAX_BYTES).is_none().then_some(pattern)?)).ok()?;
        let has_only_anchors = parsed.properties().look_set().iter().all(|it| matches!(it, Look::Start | Look::End));
        has_only_anchors.then(|| Self(simplify(&parsed, &ClassUnicode::empty())))
    }

    pub fn one_of<'a>(texts: impl Iterator<Item = &'a str>) -> Self {
        Self(Hir::alternation(texts.map(|text| Hir::literal(text.as_bytes())).collect()))
    }

    /// Without the characters that would end a JSON string, or need an escape there.
    pub fn inside_json(self) -> Self {
        let ranges = [('\0', '\x1f'), ('"', '"'), ('\\', '\\')].map(|(from, to)| ClassUnicodeRange::new(from, to));
        Self(simplify(&self.0, &ClassUnicode::new(ranges)))
    }

    /// `None` if no match begins with the text.
    pub fn after(&self, text: &str) -> Option<Self> {
        let mut steps = MAX_STEPS;
        text.chars().try_fold(self.0.clone(), |rest, next| derive(&rest, next, 0, &mut steps)).map(Self)
    }

    pub fn may_be_empty(&self) -> bool {
        may_be_empty(&self.0)
    }

    pub fn into_format(self) -> Format {
        let mut pattern = String::new();
        for letter in self.0.to_string().chars() {
            // xgrammar reads its pattern as a C string.
            let _ = if letter.is_ascii_control() {
                write!(pattern, "\\x{:02x}", letter as u8)
            } else {
                pattern.write_char(letter)
            };
        }
        Format::regex(pattern)
    }
}

/// JSON Schema's `\d` and `\w` are ASCII, and Rust's are not.
fn with_ascii_classes(pattern: &str) -> String {
    let (mut out, mut letters) = (String::new(), pattern.chars());
    while let Some(letter) = letters.next() {
        match (letter, (letter == '\\').then(|| letters.next()).flatten()) {
            (_, Some('d')) => out += "[0-9]",
            (_, Some('D')) => out += "[^0-9]",
            (_, Some('w')) => out += "[0-9A-Za-z_]",
            (_, Some('W')) => out += "[^0-9A-Za-z_]",
            (letter, escaped) => out.extend([letter].into_iter().chain(escaped)),
        }
    }
    out
}

/// With no anchors, groups or lazy repetitions, and with no class that has a banned character.
fn simplify(hir: &Hir, banned: &ClassUnicode) -> Hir {
    let each = |parts: &[Hir]| parts.iter().map(|part| simplify(part, banned)).collect();
    match hir.kind() {
        HirKind::Look(_) => Hir::empty(),
        HirKind::Capture(group) => simplify(&group.sub, banned),
        HirKind::Repetition(it) => repeat(simplify(&it.sub, banned), it.min, it.max),
        HirKind::Concat(parts) => Hir::concat(each(parts)),
        HirKind::Alternation(parts) => Hir::alternation(each(parts)),
        HirKind::Class(Class::Unicode(class)) => {
            let mut class = class.clone();
            class.difference(banned);
            Hir::class(Class::Unicode(class))
        }
        HirKind::Empty | HirKind::Literal(_) | HirKind::Class(Class::Bytes(_)) => hir.clone(),
    }
}

fn derive(hir: &Hir, next: char, depth: u32, steps: &mut usize) -> Option<Hir> {
    *steps = steps.checked_sub(1).filter(|_| depth < 2 * MAX_DEPTH)?;
    match hir.kind() {
        HirKind::Literal(text) => text.0.strip_prefix(next.encode_utf8(&mut [0; 4]).as_bytes()).map(Hir::literal),
        HirKind::Class(Class::Unicode(class)) => {
            class.iter().any(|range| (range.start()..=range.end()).contains(&next)).then(Hir::empty)
        }
        HirKind::Repetition(it) => {
            let more = repeat((*it.sub).clone(), it.min.saturating_sub(1), it.max.map(|max| max.saturating_sub(1)));
            Some(Hir::concat(vec![derive(&it.sub, next, depth + 1, steps)?, more]))
        }
        HirKind::Alternation(parts) => any_of(parts.iter().filter_map(|it| derive(it, next, depth + 1, steps))),
        HirKind::Concat(parts) => {
            let may_begin = parts.iter().position(|part| !may_be_empty(part)).map_or(parts.len(), |at| at + 1);
            any_of((0..may_begin).filter_map(|at| {
                let first = derive(&parts[at], next, depth + 1, steps)?;
                *steps = steps.checked_sub(parts.len())?;
                Some(Hir::concat([first].into_iter().chain(parts[at + 1..].iter().cloned()).collect()))
            }))
        }
        HirKind::Empty | HirKind::Look(_) | HirKind::Capture(_) | HirKind::Class(Class::Bytes(_)) => None,
    }
    // An alternative that ran out of steps would otherwise pass for one that does not match.
    .filter(|_| *steps > 0)
}

fn repeat(sub: Hir, min: u32, max: Option<u32>) -> Hir {
    Hir::repetition(Repetition { min, max, greedy: true, sub: Box::new(sub) })
}

fn any_of(alternatives: impl Iterator<Item = Hir>) -> Option<Hir> {
    let mut distinct = Vec::new();
    for alternative in alternatives {
        let parts = match alternative.kind() {
            HirKind::Alternation(parts) => parts.clone(),
            _ => vec![alternative],
        };
        for part in parts {
            if !distinct.contains(&part) {
                distinct.push(part);
            }
        }
    }
    (!distinct.is_empty()).then(|| Hir::alternation(distinct))
}

fn may_be_empty(hir: &Hir) -> bool {
    hir.properties().minimum_len() == Some(0)
}
