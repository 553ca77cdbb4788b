//! The digits that may still follow a number that has begun, so that it ends within its schema's bounds.

use serde_json::Value;

use super::{Format, pattern::Pattern};

const INTEGER: &str = "-?(0|[1-9][0-9]*)";
const NUMBER: &str = r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?";
/// The most digits that are added before the point, and after it. A double tells these apart.
const WHOLE_DIGITS: usize = 15;
const FRACTION_DIGITS: usize = 6;

pub struct Number<'a> {
    pub schema: &'a Value,
    pub is_integer: bool,
}

impl Number<'_> {
    pub fn fits(&self, text: &str) -> bool {
        let is_number = serde_json::from_str::<serde_json::Number>(text).is_ok();
        is_number && !(self.is_integer && text.contains(['.', 'e', 'E'])) && self.side(text) == 0
    }

    /// `None` if the text cannot become a number that fits.
    pub fn after(&self, text: &str) -> Option<Format> {
        let unbounded = self.syntax().after(text)?;
        if ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"].iter().all(|it| self.bound(it).is_none()) {
            return Some(unbounded.into_format());
        }
        let endings = self.endings(text);
        (!endings.is_empty()).then(|| Format::regex(format!("(?:{})", endings.join("|"))))
    }

    fn endings(&self, text: &str) -> Vec<String> {
        let then = |more: String, written: String| {
            self.endings(&format!("{text}{more}")).into_iter().map(move |rest| format!("{written}{rest}"))
        };
        if text == "-" {
            return (0..10).flat_map(|digit| then(digit.to_string(), digit.to_string())).collect();
        }
        let most = match text.trim_start_matches('-') {
            digits if digits == "0" || digits.contains(['e', 'E']) => 0,
            digits if digits.contains('.') => FRACTION_DIGITS,
            _ => WHOLE_DIGITS,
        };
        let mut endings: Vec<_> = self.fits(text).then(String::new).into_iter().collect();
        endings.extend((1..=most).flat_map(|count| self.digits(text, count)));
        if !self.is_integer && !text.contains(['.', 'e', 'E']) {
            endings.extend(then(".".into(), r"\.".into()));
        }
        endings
    }

    /// Patterns of exactly so many more digits.
    fn digits(&self, text: &str, count: usize) -> Vec<String> {
        match ["0", "9"].map(|digit| self.side(&format!("{text}{}", digit.repeat(count)))) {
            [0, 0] => vec![if count == 0 { String::new() } else { format!("[0-9]{{{count}}}") }],
            [low, high] if low == high => Vec::new(),
            _ => (0..10)
                .flat_map(|digit| {
                    let rests = self.digits(&format!("{text}{digit}"), count - 1);
                    rests.into_iter().map(move |rest| format!("{digit}{rest}"))
                })
                .collect(),
        }
    }

    /// -1 below the bounds, 1 above them, and 0 within.
    fn side(&self, text: &str) -> i8 {
        let value: f64 = text.parse().unwrap_or(f64::INFINITY);
        let is = |name, test: fn(&f64, &f64) -> bool| self.bound(name).is_some_and(|bound| test(&value, &bound));
        if is("minimum", f64::lt) || is("exclusiveMinimum", f64::le) {
            -1
        } else {
            (is("maximum", f64::gt) || is("exclusiveMaximum", f64::ge)).into()
        }
    }

    fn bound(&self, name: &str) -> Option<f64> {
        self.schema[name].as_f64()
    }

    fn syntax(&self) -> Pattern {
        Pattern::parse(if self.is_integer { INTEGER } else { NUMBER }).expect("it is ours")
    }
}
