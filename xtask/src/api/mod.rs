//! `cargo xtask api`: fails if something that has been released is gone or has changed.
//!
//! Each file in `api/` lists facts about one interface, a line each. Every line must still be true
//! of the code, which may have more.

mod c;
mod flags;
pub mod rust;

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use anyhow::{Result, ensure};

use crate::{c_library, python, shell};

type Facts = BTreeSet<String>;

/// `package` is a folder that holds the installed wheel. With `release`, the listings are then
/// brought up to date.
pub fn run(package: &Path, release: bool) -> Result<()> {
    let [_, header] = c_library::build_for_tests()?;
    let signatures = shell::read(python::with_package(package).arg("xtask/src/api/python.py"))?;
    let interfaces = [
        ("rust", rust::facts()?),
        ("c", c::facts(&fs::read_to_string(header)?)),
        ("python", signatures.lines().map(str::to_owned).collect()),
        ("bench", flags::facts()?),
    ];
    for (name, facts) in interfaces {
        let path = shell::root().join(format!("api/{name}.txt"));
        check(&fs::read_to_string(&path)?, &facts)?;
        if release {
            fs::write(path, String::from_iter(facts.iter().flat_map(|fact| [fact, "\n"])))?;
        }
    }
    Ok(())
}

fn check(released: &str, facts: &Facts) -> Result<()> {
    let broken = Vec::from_iter(released.lines().filter(|&line| !facts.contains(line)));
    ensure!(broken.is_empty(), "this was released, and no longer holds:\n{}", broken.join("\n"));
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    const HEADER: &str = "/** Why. */\n#define MODE 1\ntypedef struct pair {\n  int a;\n  int b;\n} \
        pair;\nint copy(const char *from,\n         size_t bytes);\n";

    fn holds_after(change: impl Fn(&str) -> String) -> bool {
        let released = Vec::from_iter(c::facts(HEADER)).join("\n");
        check(&released, &c::facts(&change(HEADER))).is_ok()
    }

    #[test]
    fn a_header_may_grow_but_not_change() {
        assert!(holds_after(|header| header.replace("Why", "Because") + "int more(void);"));
        for (old, new) in [("MODE 1", "MODE 2"), ("size_t", "int"), ("int a;", "int c; int a;")] {
            assert!(!holds_after(|header| header.replace(old, new)), "{old} became {new}");
        }
    }

    #[test]
    fn a_struct_that_states_its_size_may_grow_at_the_end() {
        let facts =
            |fields| c::facts(&format!("typedef struct {{\n size_t size;\n {fields}\n}} x;"));
        let released = Vec::from_iter(facts("int a;")).join("\n");
        assert!(check(&released, &facts("int a; int b;")).is_ok());
        assert!(check(&released, &facts("int b; int a;")).is_err());
    }

    #[test]
    fn only_a_type_that_is_not_exhaustive_may_gain_a_member() {
        let facts = |attribute: &str, more: &[&str]| {
            let first = format!("{attribute}pub enum kvferry::Side");
            let items =
                [&first, "pub kvferry::Side::Source"].into_iter().chain(more.iter().copied());
            rust::with_member_lists(items.map(str::to_owned).collect())
        };
        for (attribute, may_grow) in [("", false), ("#[non_exhaustive] ", true)] {
            let released = Vec::from_iter(facts(attribute, &[])).join("\n");
            let grown = facts(attribute, &["pub kvferry::Side::Both"]);
            assert_eq!(check(&released, &grown).is_ok(), may_grow);
        }
    }
}
