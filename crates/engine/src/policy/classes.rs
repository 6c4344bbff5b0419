//! IO classes, and their rules file. That is Open CAS's CSV, with a few more conditions.

use std::ops::{Range, RangeInclusive};

use mica_format::{Name, SECTOR_BYTES};

use super::class_csv::{Reader, Row};
use crate::units::parse_size;

pub const MAX_CLASSES: usize = 33;
const MAX_CONDITIONS: usize = 64;
/// These conditions need what only the kernel above a filesystem knows.
const BEYOND_BLOCKS: [&str; 10] = [
    "metadata",
    "direct",
    "directory",
    "file_size",
    "file_offset",
    "file_name_prefix",
    "extension",
    "pid",
    "process_name",
    "wlth",
];
const NO_PREFETCH_CLASS: &str = "class 33 is ignored. Open CAS keeps what it prefetches there, and mica has no separate class for that.";

/// The classes are in the order of their ids. The first is class 0, which takes what no other does.
#[derive(Clone, Debug)]
pub struct Classes(Vec<Class>);

#[derive(Clone, Debug)]
pub struct Class {
    pub id: u8,
    pub rule: String,
    /// The highest number is evicted first. A class with `None` is pinned.
    pub priority: Option<u8>,
    /// The most that the class may hold of the cache.
    pub share_percent: u8,
    /// Each condition comes with whether "or" joins it to those before it.
    conditions: Vec<(bool, Condition)>,
    warnings: Vec<String>,
}

#[derive(Clone, Debug)]
enum Condition {
    Always,
    /// No later class is tried.
    Done,
    Disk(Name),
    IsWrite(bool),
    /// The id of the class that the rules before this one have chosen.
    Class(Comparison),
    Offset(Comparison),
    Sector(Comparison),
    Size(Comparison),
}

#[derive(Clone, Debug)]
struct Comparison {
    values: RangeInclusive<u64>,
    is_within: bool,
}

impl Default for Classes {
    fn default() -> Self {
        Self(vec![Class {
            id: 0,
            rule: "unclassified".into(),
            priority: Some(u8::MAX),
            share_percent: 100,
            conditions: Vec::new(),
            warnings: Vec::new(),
        }])
    }
}

impl Classes {
    pub const MAX_BYTES: usize = 64 << 10;

    /// A text without any class gives the default.
    pub fn parse(text: &str) -> Result<Self, String> {
        Ok(Self::parse_rows(text)?.unwrap_or_default())
    }

    /// As [`Self::parse`], for a file that a user loads: one without any class is a mistake.
    pub fn parse_nonempty(text: &str) -> Result<Self, String> {
        Self::parse_rows(text)?.ok_or_else(|| {
            "the file has no class. To remove all classes, clear them instead.".into()
        })
    }

    fn parse_rows(text: &str) -> Result<Option<Self>, String> {
        if text.len() > Self::MAX_BYTES {
            return Err("it is longer than 64 KiB.".into());
        }
        let (mut reader, mut has_prefetch_row) = (Reader::default(), false);
        let mut classes: Vec<Class> = Vec::new();
        let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n");
        for (number, line) in (1..).zip(text.split(['\n', '\r'])) {
            let in_line = |cause| format!("line {number}: {cause}");
            let class = match reader.read(line).map_err(in_line)? {
                None => continue,
                Some(["33", rule, ..]) if rule.eq_ignore_ascii_case("prefetch") => {
                    has_prefetch_row = true;
                    continue;
                }
                Some(row) => Class::parse(row).map_err(in_line)?,
            };
            if classes.iter().any(|other| other.id == class.id) {
                let id = class.id;
                return Err(in_line(format!("class {id} comes twice. Give each its own id.")));
            }
            classes.push(class);
        }
        if classes.is_empty() {
            return Ok(None);
        }
        // The sort is stable, so the file's own class 0 wins.
        classes.extend(Self::default().0);
        classes.sort_by_key(|class| class.id);
        classes.dedup_by_key(|class| class.id);
        classes[0].warnings.extend(has_prefetch_row.then(|| NO_PREFETCH_CLASS.into()));
        Ok(Some(Self(classes)))
    }

    pub fn all(&self) -> &[Class] {
        &self.0
    }

    /// Returns the last class that matches, or the first that gets to its `done`.
    pub fn of(&self, disk: &Name, request: &Range<u64>, is_write: bool) -> &Class {
        let mut found = &self.0[0];
        for class in &self.0[1..] {
            let mut matches = true;
            for (is_or, condition) in &class.conditions {
                let holds = match condition {
                    Condition::Done if matches || *is_or => return class,
                    Condition::Always | Condition::Done => true,
                    Condition::Disk(name) => name == disk,
                    Condition::IsWrite(wanted) => *wanted == is_write,
                    Condition::Class(it) => it.holds(found.id.into()),
                    Condition::Offset(it) => it.holds(request.start),
                    Condition::Sector(it) => it.holds(request.start / SECTOR_BYTES),
                    Condition::Size(it) => it.holds(request.end - request.start),
                };
                matches = if *is_or { matches || holds } else { matches && holds };
            }
            found = if matches { class } else { found };
        }
        found
    }
}

impl Class {
    /// Where mica treats the class's file otherwise than Open CAS would.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }

    fn parse([id, rule, priority, share]: Row) -> Result<Self, String> {
        let id = super::caching::count(id, 0, MAX_CLASSES as u64 - 1)
            .map_err(|cause| format!("the id {cause}"))? as u8;
        let priority = match priority.to_ascii_lowercase().as_str() {
            "" | "pinned" => None,
            text => Some(text.parse().map_err(|_| {
                format!("{text:?} is no priority. Give one from 0 to 255, or pinned.")
            })?),
        };
        let (number, scale) =
            share.strip_suffix('%').map_or((share, 100.0), |number| (number, 1.0));
        let percent = number
            .trim()
            .replace(',', ".")
            .parse::<f64>()
            .ok()
            .map(|it| it * scale)
            .filter(|it| *it == 0.0 || (1.0..=100.0).contains(it));
        let percent = percent
            .ok_or_else(|| format!("{share:?} is no share. Give 0, or one from 0.01 to 1."))?;
        let conditions = parse_rule(rule)?;
        if id == 0 && !matches!(conditions[..], [(_, Condition::Always)]) {
            return Err("class 0 takes what no other does, so its rule is `unclassified`. Give this one another id.".into());
        }
        let warning = differs_from_open_cas(&conditions).then(|| {
            format!(
                "class {id}: mica reads {rule:?} from left to right, so `A&B|C` matches whenever C does. Open CAS stops at an `&` that follows a false condition, and reads it as `A&(B|C)`. For that meaning, write `B|C&A`."
            )
        });
        Ok(Self {
            id,
            warnings: warning.into_iter().collect(),
            rule: rule.into(),
            priority,
            share_percent: percent.round() as u8,
            conditions,
        })
    }
}

/// Open CAS gives up on a rule at an "and" whose left side is false. mica goes on, so the two
/// differ if an "or" follows, unless both have stopped at a `done` by then.
fn differs_from_open_cas(conditions: &[(bool, Condition)]) -> bool {
    let (mut may_be_false, mut may_have_given_up) = (false, false);
    for (is_or, condition) in conditions {
        if *is_or && may_have_given_up {
            return true;
        }
        may_have_given_up |= !is_or && may_be_false;
        let may_fail = !matches!(condition, Condition::Always | Condition::Done);
        may_be_false = if *is_or { may_be_false && may_fail } else { may_be_false || may_fail };
        if matches!(condition, Condition::Done) && !may_be_false {
            return false;
        }
    }
    false
}

fn parse_rule(rule: &str) -> Result<Vec<(bool, Condition)>, String> {
    let signs = |word| match str::to_ascii_lowercase(word).as_str() {
        "and" => "&",
        "or" => "|",
        _ => word,
    };
    let rule: String = rule.split_whitespace().map(signs).collect();
    let joints = [false].into_iter().chain(rule.matches(['&', '|']).map(|sign| sign == "|"));
    let conditions = rule.split(['&', '|']).map(parse_condition).collect::<Result<Vec<_>, _>>()?;
    if conditions.len() > MAX_CONDITIONS {
        return Err(format!("a rule has at most {MAX_CONDITIONS} conditions."));
    }
    Ok(joints.zip(conditions).collect())
}

fn parse_condition(text: &str) -> Result<Condition, String> {
    let (kind, operand) = text.split_once(':').unwrap_or((text, ""));
    let (kind, lower) = (kind.to_ascii_lowercase().replace('-', "_"), operand.to_ascii_lowercase());
    match kind.as_str() {
        "unclassified" => Ok(Condition::Always),
        "done" => Ok(Condition::Done),
        "disk" => operand.parse().map(Condition::Disk).map_err(|cause| cause.to_string()),
        "io_direction" | "direction" => {
            super::caching::choose(&lower, [("read", false), ("write", true)])
                .map(Condition::IsWrite)
        }
        "io_class" => Comparison::parse(&lower).map(Condition::Class),
        "offset" => Comparison::parse(&lower).map(Condition::Offset),
        "lba" => Comparison::parse(&lower).map(Condition::Sector),
        "request_size" => Comparison::parse(&lower).map(Condition::Size),
        "core_id" => Err("mica's disks have names, and no `core_id`. Write disk:NAME.".into()),
        _ if BEYOND_BLOCKS.contains(&kind.as_str()) => Err(format!(
            "`{kind}` needs to know of files or processes, and mica sees only blocks. Remove that rule."
        )),
        _ => Err(format!(
            "{text:?} is no condition. Use disk, offset, lba, request_size, io_direction, io_class or done."
        )),
    }
}

impl Comparison {
    fn parse(text: &str) -> Result<Self, String> {
        let (operator, number) = text.split_once(':').unwrap_or(("eq", text));
        let number = parse_size(number)?;
        let (equal, from, up_to) = ((number, number), (number, u64::MAX), (0, number));
        let operators = [
            ("eq", (equal, true)),
            ("ne", (equal, false)),
            ("ge", (from, true)),
            ("lt", (from, false)),
            ("le", (up_to, true)),
            ("gt", (up_to, false)),
        ];
        super::caching::choose(operator, operators)
            .map(|((least, most), is_within)| Self { values: least..=most, is_within })
    }

    fn holds(&self, value: u64) -> bool {
        self.values.contains(&value) == self.is_within
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn last_match_wins_unless_one_is_done() {
        let text = "\u{feff}IO class id,IO class name,Eviction priority,Allocation\r\n\r\n\
            2, \"LBA:lt:16 & done\" ,,0.5\r\n3,request_size:gt:4K or disk:db and io_direction:write,7,10%,,\r\n1\toffset:lt:1M\t0\t0\r\n";
        let classes = Classes::parse(text).unwrap();
        let id = |disk: &str, request, is_write| {
            classes.of(&disk.parse().unwrap(), &request, is_write).id
        };
        assert_eq!(
            [
                id("db", 0..512, true),
                id("db", 8192..8704, true),
                id("db", 8192..8704, false),
                id("web", 1 << 20..2 << 20, true),
                id("web", 1 << 20..2 << 20, false)
            ],
            [2, 3, 1, 3, 0]
        );
        let shares: Vec<_> =
            classes.all().iter().map(|it| (it.priority, it.share_percent)).collect();
        assert_eq!(shares, [(Some(255), 100), (Some(0), 0), (None, 50), (Some(7), 10)]);
    }

    #[test]
    fn io_class_is_the_class_chosen_so_far() {
        let classes =
            Classes::parse("1;lba:lt:8;1;0,5\n2;io_class:eq:1&direction:write;1;1").unwrap();
        let id = |request, is_write| classes.of(&"d".parse().unwrap(), &request, is_write).id;
        assert_eq!([id(0..512, false), id(0..512, true), id(4096..8192, true)], [1, 2, 0]);
        assert_eq!(classes.all()[1].share_percent, 50);
    }

    #[test]
    fn prefetch_class_of_open_cas_is_ignored_with_a_warning() {
        let classes = Classes::parse("0,unclassified,22,1\n33,prefetch,21,1").unwrap();
        assert!(matches!(classes.all(), [only] if only.warnings() == [NO_PREFETCH_CLASS]));
    }

    #[test]
    fn file_without_a_class_is_refused() {
        for text in ["", "\u{feff}\r\n", "id,rule,priority,share\n# nothing\n"] {
            assert!(Classes::parse_nonempty(text).unwrap_err().contains("no class"), "{text}");
            assert_eq!(Classes::parse(text).unwrap().all().len(), 1);
        }
    }

    /// Tries every rule of three independent conditions against a model of Open CAS.
    #[test]
    fn rule_gets_a_warning_exactly_if_open_cas_would_classify_otherwise() {
        let requests = (0..8u64).map(|bits| [bits & 1 == 0, bits & 2 == 0, bits & 4 == 0]);
        for signs in [["&", "&"], ["&", "|"], ["|", "&"], ["|", "|"]] {
            let [first, second] = signs;
            let text = format!("1,disk:a{first}lba:0{second}direction:write,1,1");
            let classes = Classes::parse(&text).unwrap();
            let differs = requests.clone().any(|[a, b, c]| {
                let open_cas =
                    signs.into_iter().zip([b, c]).try_fold(a, |so_far, next| match next {
                        ("&", holds) => so_far.then_some(holds),
                        (_, holds) => Some(so_far || holds),
                    });
                let (disk, start) = (if a { "a" } else { "b" }, if b { 0 } else { 512 });
                let mica = classes.of(&disk.parse().unwrap(), &(start..1024), c).id == 1;
                mica != open_cas.unwrap_or(false)
            });
            assert_eq!(classes.all()[1].warnings().len(), usize::from(differs), "{text}");
        }
        for (rule, differs) in [("lba:0&done|lba:1", true), ("lba:0|done&lba:1|lba:2", false)] {
            assert_eq!(differs_from_open_cas(&parse_rule(rule).unwrap()), differs, "{rule}");
        }
    }

    #[test]
    fn bad_line_is_refused_by_its_number() {
        for (line, words) in [
            ("1,file_size:le:4096&done,9,1", "`file_size` needs"),
            ("33,lba:0,1,1", "0 to 32"),
            ("0,unclassified,1,1", "twice"),
            ("1,lba:about:0,1,1", "eq, ne"),
            ("1,lba:0&,1,1", "no condition"),
            ("1,lba:0,256,1", "no priority"),
            ("1,lba:0,1,NaN", "no share"),
            ("1,lba:0", "four fields"),
        ] {
            let error = Classes::parse(&format!("0,unclassified,22,1\n{line}")).unwrap_err();
            assert!(error.starts_with("line 2: ") && error.contains(words), "{error}");
        }
    }
}
