//! Runs the commands that the manual shows, and follows its links.
//!
//! All `console` blocks of a page run in one shell. A line that starts with `$ ` is a command, which
//! has to succeed and to print the lines below it. A line of `...` stands for any number of lines.

use std::fs;
use std::path::{Path, PathBuf};

use mica_testkit::real::S3Server;

use crate::kernel::share_kernel;
use crate::*;

const REPOSITORY: &str = env!("CARGO_MANIFEST_DIR");
/// The working directory and the host name that the pages show.
const SHOWN_DIR: &str = "/srv/demo";
const SHOWN_HOST: &str = "host1";
/// The shell prints this after each command, followed by the exit code.
const SEPARATOR: &str = "@@exit ";

#[test]
fn readme_tour() {
    follow("README.md", StoreAccess::default());
}

#[test]
fn first_disk() {
    let server = S3Server::minio();
    follow("docs/guides/first-disk.md", server.access());
}

#[test]
fn postgresql() {
    follow("docs/guides/postgresql.md", StoreAccess::default());
}

#[test]
fn sandboxes() {
    follow("docs/guides/sandboxes.md", StoreAccess::default());
}

#[test]
fn hard_disk() {
    follow("docs/guides/hard-disk.md", StoreAccess::default());
}

#[test]
fn restore() {
    follow("docs/guides/restore.md", StoreAccess::default());
}

#[test]
fn backup() {
    follow("docs/guides/backup.md", StoreAccess::default());
}

#[test]
fn lost_node() {
    follow("docs/guides/lost-node.md", StoreAccess::default());
}

#[test]
fn groups() {
    follow("docs/guides/groups.md", StoreAccess::default());
}

#[test]
fn two_nodes() {
    follow("docs/guides/two-nodes.md", StoreAccess::default());
}

#[test]
fn maintenance() {
    follow("docs/guides/maintenance.md", StoreAccess::default());
}

#[test]
fn mistakes() {
    follow("docs/guides/mistakes.md", StoreAccess::default());
}

struct Step<'a> {
    command: &'a str,
    shown: Vec<&'a str>,
}

fn steps(page: &str) -> Vec<Step<'_>> {
    let mut steps = Vec::new();
    for block in page.split("```console\n").skip(1) {
        for line in block.lines().take_while(|line| *line != "```") {
            match line.strip_prefix("$ ") {
                Some(command) => steps.push(Step { command, shown: Vec::new() }),
                None => steps.last_mut().unwrap().shown.push(line),
            }
        }
    }
    steps
}

fn follow(page: &str, access: StoreAccess) {
    let Some(_kernel) = share_kernel() else { return };
    let text = fs::read_to_string(Path::new(REPOSITORY).join(page)).unwrap();
    let steps = steps(&text);
    assert!(!steps.is_empty(), "{page} shows no commands");

    // The pages use these two state directories. Dropping the nodes removes whatever a page that
    // went wrong has left running or mounted.
    let (mut first, mut second) = (node(&access), node(&access));
    (first.root, second.root) = (first.path("node-a"), first.path("node-b"));
    let postgres = first.sh("chmod 755 .; ls -d /usr/lib/postgresql/*/bin | tail -n1");
    let programs = Path::new(MICA).parent().unwrap().display();
    let path = format!("{programs}:{postgres}:{}:/usr/sbin:/sbin", std::env::var("PATH").unwrap());

    // The shell goes on after a failure, so that it reaches the page's own cleanup.
    let line = |step: &Step| format!("{}\necho {SEPARATOR}$?\n", step.command);
    let script = format!("exec 2>&1\n{}", steps.iter().map(line).collect::<String>());
    first.binary = "bash".into();
    let output = first.command("-c").arg(script).env("PATH", path).output().unwrap();
    first.binary = MICA.into();

    let output = String::from_utf8_lossy(&output.stdout)
        .replace(first.dir.path().to_str().unwrap(), SHOWN_DIR);
    let (mut rest, mut faults) = (output.as_str(), String::new());
    for Step { command, shown } in &steps {
        let (printed, after) = rest.split_once(SEPARATOR).expect(&output);
        let (code, after) = after.split_once('\n').unwrap();
        if code != "0" || !agree(shown, &printed.lines().collect::<Vec<_>>()) {
            faults += &format!("\n$ {command}\n{printed}(exit code {code})\n");
        }
        rest = after;
    }
    assert!(faults.is_empty(), "{page} does not show what these commands did:\n{faults}");
}

fn agree(shown: &[&str], printed: &[&str]) -> bool {
    match (shown, printed) {
        (["...", shown @ ..], _) => (0..=printed.len()).any(|at| agree(shown, &printed[at..])),
        ([a, shown @ ..], [b, printed @ ..]) => lines_agree(a, b) && agree(shown, printed),
        _ => shown.is_empty() && printed.is_empty(),
    }
}

fn lines_agree(shown: &str, printed: &str) -> bool {
    let (shown, printed) = (stable(shown), stable(printed));
    shown.len() == printed.len()
        && shown.iter().zip(printed).all(|(&a, b)| a == b || a == SHOWN_HOST)
}

/// The words of a line, with `#` for each id, time and size. Plain counts stay.
fn stable(line: &str) -> Vec<&str> {
    let words: Vec<_> =
        line.split_whitespace().map(|it| it.trim_matches(['(', ')', ',', '.', ':'])).collect();
    let is_unit = |word: &str| ["B", "KiB", "MiB", "GiB", "TiB", "ms", "objects"].contains(&word);
    let varies = |at: usize| {
        let word = words[at];
        let last_part = word.rsplit(['-', '@']).next().unwrap();
        let is_id = last_part.len() >= 8 && last_part.chars().all(|it| it.is_ascii_hexdigit());
        let moment = word.rsplit('@').next().unwrap();
        let is_point_or_time =
            moment.starts_with(|it: char| it.is_ascii_digit()) && moment.parse::<u64>().is_err();
        let is_amount = is_unit(word) || words.get(at + 1).is_some_and(|next| is_unit(next));
        is_id || is_point_or_time || is_amount || (at > 0 && words[at - 1] == "pid")
    };
    (0..words.len()).map(|at| if varies(at) { "#" } else { words[at] }).collect()
}

#[test]
fn only_ids_times_and_sizes_may_differ() {
    assert!(agree(&["at point 1-2, 3 MiB, in 5s"], &["at  point 2-10, 1.5 KiB, in 12s"]));
    assert!(agree(&["a", "...", "d"], &["a", "b", "c", "d"]));
    assert!(!agree(&["1000"], &["10"]));
    assert!(!agree(&["job-17 is attached"], &["job-18 is attached"]));
    assert!(!agree(&["a"], &["a", "warning"]));
}

/// The lines of a page that are outside its code blocks.
fn prose(page: &Path) -> String {
    fs::read_to_string(page).unwrap().split("```").step_by(2).collect()
}

/// Whether a heading of the page has this anchor, as GitHub derives it.
fn has_anchor(page: &Path, anchor: &str) -> bool {
    prose(page).lines().filter(|line| line.starts_with('#')).any(|heading| {
        let title = heading.trim_start_matches('#').trim().to_lowercase().replace(' ', "-");
        title.chars().filter(|&it| it.is_alphanumeric() || "-_".contains(it)).eq(anchor.chars())
    })
}

#[test]
fn relative_links_and_anchors_resolve() {
    let top = Path::new(REPOSITORY);
    let mut pages: Vec<PathBuf> =
        files_below(&top.join("docs")).into_iter().map(|(_, path)| path).collect();
    pages.retain(|path| path.extension().is_some_and(|it| it == "md"));
    pages.extend(["README.md", "CONTRIBUTING.md"].map(|name| top.join(name)));
    let mut broken = Vec::new();
    for page in &pages {
        let text = prose(page);
        let links = text.split("](").skip(1).map(|rest| rest.split(')').next().unwrap());
        for link in links.filter(|link| !link.contains("://")) {
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { page.clone() } else { page.with_file_name(file) };
            if !target.exists() || !(anchor.is_empty() || has_anchor(&target, anchor)) {
                broken.push(format!("{}: {link}", page.display()));
            }
        }
    }
    assert!(broken.is_empty(), "{broken:#?}");
}
