//! The rows and columns of a file of IO classes, as Open CAS and spreadsheets write it.

/// The names that a header may give each column, best first. The first is Open CAS's.
const COLUMNS: [&[&str]; 4] = [
    &["IO class id", "class id", "id"],
    &["IO class name", "rule", "class name", "name"],
    &["Eviction priority", "priority"],
    &["Allocation", "share"],
];

/// The id, the rule, the priority and the share of one class.
pub type Row<'a> = [&'a str; 4];

/// Reads a file line by line, and remembers what its header says.
pub struct Reader {
    /// Where each field of a [`Row`] is in a line.
    positions: [usize; 4],
    /// How many columns there are, including those that mica ignores.
    width: usize,
    /// The header's separator is tried first on the lines below it.
    separator: char,
}

impl Default for Reader {
    fn default() -> Self {
        Self { positions: [0, 1, 2, 3], width: 4, separator: ';' }
    }
}

impl Reader {
    /// Returns `None` for a header, a comment or a blank line.
    pub fn read<'a>(&mut self, line: &'a str) -> Result<Option<Row<'a>>, String> {
        let (separator, fields) = self.split(line);
        if line.starts_with("sep=") || fields[0].starts_with('#') || width(&fields) == 0 {
            return Ok(None);
        }
        let named = COLUMNS.map(|names| {
            names.iter().find_map(|name| fields.iter().position(|field| is_name(field, name)))
        });
        let is_header = named.iter().flatten().count() > 1
            || (self.positions[0] == 0 && fields[0].to_ascii_lowercase().ends_with("id"));
        if is_header {
            *self = Self::from_header(named, width(&fields), separator)?;
            return Ok(None);
        }
        if width(&fields) > self.width {
            return Err(format!(
                "it has {} fields, and the file has {} columns. Name each column in a header, and put quotes around a field that holds {separator:?}.",
                width(&fields),
                self.width
            ));
        }
        if self.positions.iter().any(|&position| position >= fields.len()) {
            return Err("a class has four fields: id, rule, priority and share.".into());
        }
        Ok(Some(self.positions.map(|position| fields[position])))
    }

    /// A header may have words of its own for some columns, as long as all are in the usual order.
    fn from_header(
        named: [Option<usize>; 4],
        width: usize,
        separator: char,
    ) -> Result<Self, String> {
        let is_in_order = (0..).zip(named).all(|(usual, found)| found.is_none_or(|it| it == usual));
        match named.iter().position(Option::is_none) {
            None => Ok(Self { positions: named.map(Option::unwrap_or_default), width, separator }),
            Some(_) if is_in_order => Ok(Self { separator, ..Self::default() }),
            Some(missing) => Err(format!("the header has no column {:?}.", COLUMNS[missing][0])),
        }
    }

    /// Splits at the first separator that gives the line the fields of a class.
    fn split<'a>(&self, line: &'a str) -> (char, Vec<&'a str>) {
        let unquote = |field: &'a str| field.trim().trim_matches('"').trim();
        let split_at = |separator: char| {
            let mut is_quoted = false;
            let fields = line.split(|letter| {
                is_quoted ^= letter == '"';
                letter == separator && !is_quoted
            });
            (separator, fields.map(unquote).collect::<Vec<_>>())
        };
        let mut candidates = [self.separator, ';', ',', '\t'].into_iter().map(split_at);
        // A spreadsheet that expects another separator saves the whole line as one quoted field.
        candidates
            .find(|(_, fields)| fields.len() >= 4 && width(fields) >= 3)
            .unwrap_or_else(|| (',', line.split([',', ';']).map(unquote).collect()))
    }
}

/// Counts the fields without the empty ones that a spreadsheet pads a row with.
fn width(fields: &[&str]) -> usize {
    fields.iter().rposition(|field| !field.is_empty()).map_or(0, |last| last + 1)
}

fn is_name(field: &str, name: &str) -> bool {
    let letters = |text: &str| text.replace(|it: char| !it.is_alphanumeric(), "").to_lowercase();
    letters(field) == letters(name)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rows(text: &str) -> Result<Vec<Row<'_>>, String> {
        let mut reader = Reader::default();
        text.lines().filter_map(|line| reader.read(line).transpose()).collect()
    }

    #[test]
    fn header_says_where_each_column_is() {
        for text in [
            "1,lba:0,7,1",
            "\"1,lba:0,7,1\";;;",
            "My id,What,Rank,Room\n1,lba:0,7,1,,",
            "Allocation,Eviction priority,IO class name,IO class id\n1,7,lba:0,1",
            "Note,ID,Name,IO class name,share,priority\nraid,1,\"a, b; c\",lba:0,1,7",
            "io_class_id;rule;priority;share;note\n1;lba:0;7;1;a, b, c, d",
            "id\trule\tpriority\tshare\tnote\n# 2\tlba:1\t7\t1\n1\tlba:0\t7\t1",
        ] {
            assert_eq!(rows(text), Ok(vec![["1", "lba:0", "7", "1"]]), "{text}");
        }
    }

    #[test]
    fn columns_are_never_guessed() {
        for (text, words) in [
            ("id,rule,Allocation,Rank\n1,lba:0,1,1", "no column \"Eviction priority\""),
            ("1,lba:0,7,0,5", "5 fields"),
            ("id,rule,share,priority\n1,lba:0,1", "four fields"),
        ] {
            assert!(rows(text).is_err_and(|error| error.contains(words)), "{text}");
        }
    }
}
