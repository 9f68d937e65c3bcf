//! Printing.

use std::io::Write;
use std::time::{Duration, SystemTime};

use serde::Serialize;

use crate::status::seconds_since_1970;
use crate::text::printable;

pub fn line(text: std::fmt::Arguments<'_>) {
    if writeln!(std::io::stdout(), "{text}").is_err() {
        // What a shell reports for a program that SIGPIPE ended.
        std::process::exit(141);
    }
}

pub fn complain(text: &str) {
    let _ = writeln!(std::io::stderr(), "weightfs: {text}");
}

pub fn json(value: &impl Serialize) -> anyhow::Result<()> {
    say!("{}", serde_json::to_string_pretty(value)?);
    Ok(())
}

/// Prints rows in aligned columns. The last column, which is not padded, is the place for names.
pub fn table<const COLUMNS: usize>(heading: [&str; COLUMNS], rows: impl IntoIterator<Item = [String; COLUMNS]>) {
    let rows = rows.into_iter().map(|row| row.map(|cell| printable(&cell).into_owned()));
    let rows: Vec<[String; COLUMNS]> = [heading.map(str::to_owned)].into_iter().chain(rows).collect();
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0).min(60);
    let widths: Vec<usize> = (0..COLUMNS - 1).map(width).chain([0]).collect();
    for row in &rows {
        say!(
            "{}",
            row.iter().zip(&widths).map(|(cell, width)| format!("{cell:width$}")).collect::<Vec<_>>().join("  ")
        );
    }
}

/// `moment` is in seconds since 1970.
pub fn ago(moment: u64) -> String {
    let age = Duration::from_secs(seconds_since_1970(SystemTime::now()).saturating_sub(moment));
    format!("{:#} ago", indicatif::HumanDuration(age))
}

pub fn percent(part: u64, whole: u64) -> String {
    format!("{}%", (u128::from(part) * 100).checked_div(whole.into()).unwrap_or(100))
}
