//! Draws a drill as SVG: a lane for each pod, over a bar for each second's requests.

use super::{pods::Stage, report::Report};

const WIDTH: f64 = 900.0;
const LEFT: f64 = 210.0;
const RIGHT: f64 = 60.0;
const LANE: f64 = 18.0;
const BARS: f64 = 130.0;
const STAGES: [(Stage, &str, &str); 3] = [
    (Stage::Unready, "not ready", "#c4c9d0"),
    (Stage::Ready, "ready", "#4c86c6"),
    (Stage::Terminating, "terminating", "#e8a33d"),
];
/// In the order of `Tally::named`.
const VERDICTS: [&str; 5] = ["#5aa469", "#d1322e", "#7b3294", "#222222", "#ff5fb0"];

/// Holds only numbers, our own words and pods' names, which are DNS labels. So nothing needs escaping.
#[derive(Default)]
struct Canvas(String);

pub fn draw(report: &Report) -> String {
    let (mut canvas, length) = (Canvas::default(), report.seconds.len());
    let x = |second: f64| LEFT + (WIDTH - LEFT - RIGHT) * second / length as f64;

    canvas.legend(20.0, STAGES.iter().map(|&(_, name, colour)| (name.into(), colour)));
    let mut y = 32.0;
    for pod in &report.pods {
        canvas.text(LEFT - 8.0, y + 11.0, "end", &pod.name[pod.name.len().saturating_sub(32)..]);
        let ends = pod.stages.iter().skip(1).map(|&(at, _)| at).chain([length as f64]);
        for (&(from, stage), to) in pod.stages.iter().zip(ends) {
            match (STAGES.iter().find(|it| it.0 == stage), pod.exit_status) {
                (Some((_, _, colour)), _) => canvas.rect(x(from), y, x(to) - x(from), LANE - 4.0, colour),
                (None, Some(status)) => canvas.text(x(from) + 5.0, y + 11.0, "start", &format!("exit {status}")),
                (None, None) => {}
            }
        }
        y += LANE;
    }

    canvas.legend(
        y + 24.0,
        report.verdicts.named().map(|(name, count)| format!("{count} {name}")).into_iter().zip(VERDICTS),
    );
    let base = y + 36.0 + BARS;
    let totals = report.seconds.iter().map(|tally| tally.named().iter().map(|(_, count)| count).sum::<usize>());
    let most = totals.max().unwrap_or(0).max(1);
    canvas.text(LEFT - 8.0, base - BARS + 10.0, "end", &most.to_string());
    canvas.text(LEFT - 8.0, base - BARS / 2.0, "end", "requests ending each second");
    for (second, tally) in report.seconds.iter().enumerate() {
        let mut top = base;
        for ((_, count), colour) in tally.named().into_iter().zip(VERDICTS).filter(|((_, count), _)| *count > 0) {
            // A single loss must show.
            let height = (BARS * count as f64 / most as f64).max(2.0);
            top -= height;
            canvas.rect(x(second as f64), top, (x(1.0) - LEFT) * 0.9, height, colour);
        }
    }
    for second in (0..=length).step_by(length.div_ceil(50) * 5) {
        canvas.text(x(second as f64), base + 16.0, "middle", &format!("{second} s"));
    }
    format!(
        "<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 {WIDTH} {}' font-family='sans-serif' font-size='12'>\n\
         <rect width='100%' height='100%' fill='white'/>\n{}</svg>\n",
        base + 28.0,
        canvas.0
    )
}

impl Canvas {
    fn rect(&mut self, x: f64, y: f64, width: f64, height: f64, colour: &str) {
        self.0 += &format!("<rect x='{x:.1}' y='{y:.1}' width='{width:.1}' height='{height:.1}' fill='{colour}'/>\n");
    }

    fn text(&mut self, x: f64, y: f64, anchor: &str, text: &str) {
        self.0 += &format!("<text x='{x:.1}' y='{y:.1}' text-anchor='{anchor}'>{text}</text>\n");
    }

    fn legend<'a>(&mut self, y: f64, entries: impl Iterator<Item = (String, &'a str)>) {
        for (at, (name, colour)) in entries.enumerate() {
            let x = LEFT + 120.0 * at as f64;
            self.rect(x, y - 10.0, 10.0, 10.0, colour);
            self.text(x + 15.0, y, "start", &name);
        }
    }
}
