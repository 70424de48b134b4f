//! Each folder of a crate uses only those below it. `docs/architecture.md` shows the same order.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

/// From the top down. Those in one row do not use each other.
const LAYERS: [(&str, &[&str]); 3] = [
    (
        "src",
        &[
            "cli",
            "load server",
            "flight http mcp postgres sources web",
            "spreadsheet tools",
            "copy_text grid json net",
            "process",
        ],
    ),
    (
        "sql/src",
        &[
            "engine",
            "procedure",
            "erase",
            "decision_trail",
            "write system",
            "derive",
            "bind",
            "context",
            "translate distributed",
            "optimize",
            "lookup",
            "semantics",
            "session",
            "parse",
        ],
    ),
    (
        "catalog/src",
        &[
            "store",
            "commit backup",
            "scan",
            "state",
            "register",
            "log",
            "parquet",
            "disk",
            "definitions",
            "avro json",
            "model",
        ],
    ),
];

fn files(folder: &Path) -> Vec<PathBuf> {
    let paths = folder.read_dir().unwrap().map(|entry| entry.unwrap().path());
    paths.flat_map(|path| if path.is_dir() { files(&path) } else { vec![path] }).collect()
}

/// The modules that a path's first names are, given what follows `crate::` or `super::`.
fn named(rest: &str) -> Vec<Vec<String>> {
    let path = |text: &str| {
        let end = text.find(|c: char| !c.is_alphanumeric() && c != '_' && c != ':').unwrap_or(text.len());
        text[..end].split("::").map(str::to_owned).collect()
    };
    match rest.strip_prefix('{') {
        Some(list) => list[..list.find(';').unwrap()].split(',').map(|item| path(item.trim())).collect(),
        None => vec![path(rest)],
    }
}

/// Each module of a crate, with the modules that it names. Its unit tests may name any.
fn uses(source: &str) -> Vec<(Vec<String>, Vec<String>)> {
    let (root, mut found) = (Path::new(env!("CARGO_MANIFEST_DIR")).join(source), Vec::new());
    for file in files(&root).into_iter().filter(|file| file.extension().is_some_and(|extension| extension == "rs")) {
        let relative = file.strip_prefix(&root).unwrap().with_extension("");
        let mut module: Vec<String> = relative.iter().map(|part| part.to_str().unwrap().to_owned()).collect();
        module.pop_if(|last| ["mod", "lib", "main"].contains(&last.as_str()));
        let text = std::fs::read_to_string(&file).unwrap();
        let code = text.split("#[cfg(test)]").next().unwrap();
        for (start, word) in code.match_indices("crate::").chain(code.match_indices("super::")) {
            if code[..start].ends_with(':') || module.is_empty() {
                continue;
            }
            for path in named(&code[start + word.len()..]) {
                let ups = 1 + path.iter().take_while(|part| *part == "super").count();
                let from = if word == "crate::" { &[] } else { &module[..module.len() - ups] };
                found.push((module.clone(), [from, &path[ups - 1..]].concat()));
            }
        }
    }
    found
}

#[test]
fn a_folder_uses_only_those_below_it() {
    for (source, rows) in LAYERS {
        let row_of = |name: &str| {
            let row = rows.iter().position(|row| row.split(' ').any(|own| own == name));
            row.unwrap_or_else(|| panic!("{source}/{name} is in no layer"))
        };
        let all = uses(source);
        assert!(all.len() > 100, "{source}");
        let upwards = all.iter().filter(|(from, to)| from[0] != to[0] && row_of(&from[0]) >= row_of(&to[0]));
        let upwards: BTreeSet<_> = upwards.map(|(from, to)| format!("{} uses {}", from.join("::"), to[0])).collect();
        assert!(upwards.is_empty(), "in {source}: {upwards:#?}");
    }
}

#[test]
fn no_two_folders_within_a_folder_use_each_other() {
    for (source, _) in LAYERS {
        let (root, mut edges) = (Path::new(env!("CARGO_MANIFEST_DIR")).join(source), BTreeMap::new());
        for (from, to) in uses(source) {
            let shared = from.iter().zip(&to).take_while(|(one, other)| one == other).count();
            let folder =
                |module: &[String]| Some(module.get(..=shared)?.join("/")).filter(|path| root.join(path).is_dir());
            edges.extend(folder(&from).zip(folder(&to)).map(|edge| (edge, from.join("::"))));
        }
        let circles: Vec<_> =
            edges.iter().filter(|((from, to), _)| edges.contains_key(&(to.clone(), from.clone()))).collect();
        assert!(circles.is_empty(), "in {source}: {circles:#?}");
    }
}
