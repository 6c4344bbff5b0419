//! Bars in SVG.

const LEFT: f64 = 190.0;
const LONGEST: f64 = 400.0;
const ROW: usize = 24;

/// It has a scale of its own. Its first bar is the baseline.
pub struct Group {
    pub title: String,
    /// Names and seconds.
    pub bars: Vec<(&'static str, f64)>,
}

pub fn draw(groups: &[Group]) -> String {
    let (mut shapes, mut y) = (String::new(), 0);
    for Group { title, bars } in groups {
        y += ROW + 8;
        shapes += &format!(
            "<text x='12' y='{y}' font-weight='bold'>Waiting for reads, at 30 ms and {title}</text>\n"
        );
        for (number, (name, seconds)) in bars.iter().enumerate() {
            y += ROW;
            let (width, top) = (seconds / bars[0].1 * LONGEST, y - 13);
            let (colour, gain) = match number {
                0 => ("#999", String::new()),
                _ => ("#2a7ab9", format!(", {:.1} times faster", bars[0].1 / seconds)),
            };
            shapes += &format!(
                "<text x='12' y='{y}'>{name}</text><rect x='{LEFT}' y='{top}' width='{width:.0}' height='17' fill='{colour}'/>\
                 <text x='{:.0}' y='{y}'>{seconds:.2} s{gain}</text>\n",
                LEFT + width + 6.0
            );
        }
    }
    format!(
        "<svg xmlns='http://www.w3.org/2000/svg' width='680' height='{}' font-family='sans-serif' font-size='13'>\n\
         <rect width='100%' height='100%' fill='white'/>\n{shapes}</svg>\n",
        y + ROW
    )
}
