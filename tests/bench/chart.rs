//! Draws how much faster than fuse-overlayfs each row is, as SVG.

use std::fmt::Write;

use crate::contest::Outcome;

const COLOURS: [&str; 2] = ["#1f6feb", "#e08a00"];
const LEFT: f64 = 190.0;
const PIXELS_PER_TIME: f64 = 40.0;
const ROW_HEIGHT: usize = 34;
const TOP: usize = 40;

pub fn draw(trees: &[(&str, Outcome); 2]) -> String {
    let bottom = TOP + ROW_HEIGHT * trees[0].1.rows.len();
    let mut svg = format!(
        "<svg xmlns='http://www.w3.org/2000/svg' width='720' height='{}' font-family='sans-serif' font-size='12'>\n\
         <rect width='100%' height='100%' fill='white'/>\n\
         <text x='10' y='22' font-weight='bold'>leasefs: times as fast as the better fuse-overlayfs</text>\n",
        bottom + 24
    );
    let mut add = |element: String| writeln!(svg, "{element}").unwrap();
    for times in [1.0, 3.0, 5.0] {
        let x = LEFT + times * PIXELS_PER_TIME;
        add(format!(
            "<path d='M{x} {TOP}V{bottom}' stroke='#bbb'/><text x='{x}' y='{}' text-anchor='middle'>{times}×</text>",
            bottom + 14
        ));
    }
    for (index, ((tree, outcome), colour)) in trees.iter().zip(COLOURS).enumerate() {
        add(format!("<text x='{}' y='22' fill='{colour}'>■ {tree}</text>", 480 + 70 * index));
        for (number, (name, row)) in outcome.rows.iter().enumerate() {
            let (y, [_, speedup]) = (TOP + ROW_HEIGHT * number + 14 * index, outcome.speedups(row));
            let width = speedup.min(12.0) * PIXELS_PER_TIME;
            add(format!("<rect x='{LEFT}' y='{y}' width='{width:.0}' height='13' fill='{colour}'/>"));
            add(format!("<text x='{:.0}' y='{}'>{speedup:.1}×</text>", LEFT + width + 4.0, y + 11));
            if index == 0 {
                add(format!(
                    "<text x='{}' y='{}' text-anchor='end'>{}</text>",
                    LEFT - 8.0,
                    y + 18,
                    name.replace('`', "")
                ));
            }
        }
    }
    svg + "</svg>\n"
}
