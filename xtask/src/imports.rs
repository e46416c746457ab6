//! The import rule of host/src: a module uses only those below it, so that no circle can form.

use std::collections::BTreeMap;
use std::fs;

use anyhow::{Context, Result, ensure};
use proc_macro2::{Delimiter, TokenStream, TokenTree};

use crate::shell;

/// From the top down. Modules on one level do not use each other.
const LEVELS: [&[&str]; 12] = [
    &["validate"],
    &["attention", "conv", "files"],
    &["transfer"],
    &["pool"],
    &["fixtures"],
    &["exec"],
    &["device"],
    &["driver"],
    &["layout"],
    &["types"],
    &["error"],
    &["route", "tuning"],
];

pub fn lint() -> Result<()> {
    let folder = shell::root().join("host/src");
    let rule = Rule::new(&fs::read_to_string(folder.join("lib.rs"))?)?;
    let mut faults = Vec::new();
    for entry in walkdir::WalkDir::new(&folder).sort_by_file_name() {
        let path = entry?.into_path();
        let name = path.strip_prefix(&folder)?.to_string_lossy();
        if name.ends_with(".rs") && name != "lib.rs" {
            faults.extend(rule.faults(&name, &fs::read_to_string(&path)?)?);
        }
    }
    ensure!(faults.is_empty(), "imports must run down {LEVELS:?}:\n{}", faults.join("\n"));
    Ok(())
}

struct Rule {
    /// The module of each name that lib.rs re-exports.
    exported: BTreeMap<String, String>,
}

impl Rule {
    fn new(lib: &str) -> Result<Self> {
        let mut exported = BTreeMap::new();
        for item in lib.split("pub use ").skip(1) {
            let path = item.split(';').next().unwrap_or_default();
            let mut words = path.split(|c: char| !c.is_alphanumeric() && c != '_');
            let module = words.next().context("a re-export names no module")?;
            exported.extend(words.map(|name| (name.to_owned(), module.to_owned())));
        }
        Ok(Self { exported })
    }

    /// `file` is relative to host/src.
    fn faults(&self, file: &str, source: &str) -> Result<Vec<String>> {
        let path = Vec::from_iter(file.trim_end_matches(".rs").split('/').filter(|&p| p != "mod"));
        let level = |module: &str| LEVELS.iter().position(|level| level.contains(&module));
        let own = level(path[0]).with_context(|| format!("{file} is in no level"))?;
        let tokens = source.parse().ok().with_context(|| format!("{file} is not Rust"))?;
        let mut names = Vec::new();
        names_at_root(tokens, path.len(), &mut names);
        let fault = |name: String| {
            // `transfer` is both a module and a function.
            let module = self.exported.get(&name).filter(|_| level(&name).is_none());
            let module = module.unwrap_or(&name);
            let is_allowed = module == path[0] || level(module).is_some_and(|other| other > own);
            (!is_allowed).then(|| format!("{file} uses `{name}`, of {module}"))
        };
        Ok(names.into_iter().filter_map(fault).collect())
    }
}

/// Collects what follows `crate::`, or enough `super::` to leave a module `depth` deep.
fn names_at_root(tokens: TokenStream, depth: usize, names: &mut Vec<String>) {
    let tokens = Vec::from_iter(tokens);
    let is = |at: usize, text: &str| tokens.get(at).is_some_and(|token| token.to_string() == text);
    let mut supers = 0;
    for (at, token) in tokens.iter().enumerate() {
        match token {
            TokenTree::Group(group) => {
                let is_module = at >= 2 && is(at - 2, "mod");
                names_at_root(group.stream(), depth + usize::from(is_module), names);
            }
            TokenTree::Ident(word) => {
                supers = if word == "super" { supers + 1 } else { 0 };
                if (word == "crate" || supers == depth) && is(at + 1, ":") {
                    names.extend(tokens.get(at + 3).into_iter().flat_map(first_segments));
                }
            }
            _ => {}
        }
    }
}

/// `a` for `a`, and `a` and `c` for `{a::b, c}`.
fn first_segments(token: &TokenTree) -> Vec<String> {
    match token {
        TokenTree::Group(list) if list.delimiter() == Delimiter::Brace => {
            let tokens = Vec::from_iter(list.stream().into_iter().map(|token| token.to_string()));
            tokens.split(|token| token == ",").filter_map(|path| path.first().cloned()).collect()
        }
        other => vec![other.to_string()],
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_import_from_above_or_beside_is_found_however_it_is_written() {
        let rule = Rule::new("pub use error::{Error, Result};\npub use exec::plan::Plan;").unwrap();
        for (file, source, faults) in [
            ("driver/copy.rs", "use crate::{Error, types::launch}; pub(crate) fn f() {}", 0),
            ("driver/copy.rs", "use super::api; mod tests { use super::super::api; }", 0),
            ("driver/copy.rs", "/// See [`Plan`](crate::Plan).\nfn f() {}", 0),
            ("driver/copy.rs", "use crate::{Plan, Result, device::state};", 2),
            ("driver/copy.rs", "fn f() { crate::exec::run() }", 1),
            ("driver/copy.rs", "use super::super::exec;", 1),
            ("driver/mod.rs", "use super::Plan;", 1),
            ("driver/mod.rs", "use crate::*;", 1),
            ("conv/mod.rs", "use crate::attention::planner;", 1),
        ] {
            assert_eq!(rule.faults(file, source).unwrap().len(), faults, "{file}: {source}");
        }
        assert!(rule.faults("new.rs", "").is_err());
    }
}
