//! Imports point one way: down the library's layers, and round no cycle in any crate.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use syn::{Item, UseTree, visit::Visit};

/// A module imports only from earlier layers.
const LAYERS: &[&[&str]] = &[
    &["ptx", "params"],
    &["numeric"],
    &["base"],
    &["runtime"],
    &["groups"],
    &["quant"],
    &["route", "permute"],
    &["gemm"],
    &["exchange"],
    &["layer"],
    &["checkpoint"],
    &["catalogue", "reference"],
];

type Module = Vec<String>;
/// The modules that each module names.
type Imports = BTreeMap<Module, BTreeSet<Module>>;

/// The paths in one file, outside its tests.
#[derive(Default)]
struct Paths {
    all: Vec<Module>,
    /// Each name that a `use` brings in, with its path.
    used: BTreeMap<String, Module>,
    /// Whether the file holds more than `mod` and `use`.
    defines: bool,
}

impl Paths {
    fn add(&mut self, mut path: Module, tree: &UseTree) {
        let (last, name) = match tree {
            UseTree::Path(rest) => return self.add([path, vec![rest.ident.to_string()]].concat(), &rest.tree),
            UseTree::Group(group) => return group.items.iter().for_each(|tree| self.add(path.clone(), tree)),
            UseTree::Glob(_) => return self.all.push(path),
            UseTree::Name(name) => (&name.ident, &name.ident),
            UseTree::Rename(rename) => (&rename.ident, &rename.rename),
        };
        path.push(last.to_string());
        self.used.insert(name.to_string(), path.clone());
        self.all.push(path);
    }
}

impl Visit<'_> for Paths {
    fn visit_item(&mut self, item: &Item) {
        match item {
            Item::Use(item) => self.add(Vec::new(), &item.tree),
            Item::Mod(item) if is_test(item) => {}
            Item::Mod(item) => {
                let outside = self.all.len();
                syn::visit::visit_item_mod(self, item);
                // In an inline module, the first `super` is this file.
                self.all[outside..]
                    .iter_mut()
                    .filter(|path| path[0] == "super")
                    .for_each(|path| path[0] = "self".into());
            }
            _ => {
                self.defines = true;
                syn::visit::visit_item(self, item);
            }
        }
    }

    fn visit_path(&mut self, path: &syn::Path) {
        if path.segments.len() > 1 {
            self.all.push(path.segments.iter().map(|segment| segment.ident.to_string()).collect());
        }
        syn::visit::visit_path(self, path);
    }

    fn visit_visibility(&mut self, _: &syn::Visibility) {}
}

fn is_test(module: &syn::ItemMod) -> bool {
    let mut lists = module.attrs.iter().filter_map(|attribute| attribute.meta.require_list().ok());
    lists.any(|list| list.path.is_ident("cfg") && list.tokens.to_string().contains("test"))
}

/// Reads `file` and the modules that it declares, which lie in `folder`.
fn read(file: &Path, folder: &Path, module: Module, found: &mut BTreeMap<Module, Paths>) {
    let syntax = syn::parse_file(&fs::read_to_string(file).unwrap()).unwrap();
    for item in &syntax.items {
        if let Item::Mod(child) = item
            && child.content.is_none()
            && !is_test(child)
        {
            let name = child.ident.to_string();
            let folder = folder.join(&name);
            let file = [folder.join("mod.rs"), folder.with_extension("rs")].into_iter().find(|file| file.exists());
            read(&file.unwrap(), &folder, [module.clone(), vec![name]].concat(), found);
        }
    }
    found.entry(module).or_default().visit_file(&syntax);
}

/// The module that defines what `path` names in `from`, through any re-exports. Another crate's has none.
fn resolve(files: &BTreeMap<Module, Paths>, from: &Module, path: &[String]) -> Option<Module> {
    let mut at = from.clone();
    for (index, name) in path.iter().enumerate() {
        let child = [at.clone(), vec![name.clone()]].concat();
        match name.as_str() {
            "crate" => at.clear(),
            "super" => drop(at.pop()),
            "self" => {}
            _ if files.contains_key(&child) => at = child,
            _ if index == 0 => return None,
            // An inline module may import what its own file defines.
            _ => {
                let re_export = files[&at].used.get(name).filter(|target| *target != path);
                return re_export.map_or(Some(at.clone()), |target| resolve(files, &at, target));
            }
        }
    }
    Some(at)
}

fn imports(source: &Path) -> Imports {
    let mut files = BTreeMap::new();
    read(&source.join("lib.rs"), source, Vec::new(), &mut files);
    let of = |from: &Module, paths: &Paths| paths.all.iter().filter_map(|path| resolve(&files, from, path)).collect();
    files.iter().filter(|(_, paths)| paths.defines).map(|(from, paths)| (from.clone(), of(from, paths))).collect()
}

/// The imports that lie on a cycle. A folder counts as one module beside its siblings and its parent's own file.
fn cycles(imports: &Imports) -> Vec<String> {
    let mut edges = BTreeMap::new();
    for (from, to) in imports.iter().flat_map(|(from, all)| all.iter().map(move |to| (from, to))) {
        let depth = from.iter().zip(to).take_while(|(from, to)| from == to).count() + 1;
        let [a, b] = [from, to].map(|module| (depth, module[..depth.min(module.len())].to_vec()));
        if a != b {
            edges.entry((a, b)).or_insert_with(Vec::new).push(format!("{} -> {}", from.join("::"), to.join("::")));
        }
    }
    let on_cycle = |(start, next): &(_, _)| {
        let mut reached = BTreeSet::from([next]);
        while let Some((_, to)) = edges.keys().find(|(from, to)| reached.contains(from) && !reached.contains(to)) {
            reached.insert(to);
        }
        reached.contains(start)
    };
    edges.iter().filter(|(edge, _)| on_cycle(edge)).flat_map(|(_, imports)| imports.clone()).collect()
}

fn files_under(folder: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    entries.flat_map(|path| if path.is_dir() { files_under(&path) } else { vec![path] }).collect()
}

fn points_down(from: &str, to: &str) -> bool {
    let layer = |name| LAYERS.iter().position(|layer| layer.contains(&name));
    from == to || layer(from).zip(layer(to)).is_some_and(|(from, to)| to < from)
}

#[test]
fn no_crate_has_an_import_cycle() {
    let mut found = Vec::new();
    for folder in fs::read_dir("..").unwrap().map(|entry| entry.unwrap().path()) {
        let imports = imports(&folder.join("src"));
        found.extend(cycles(&imports).iter().map(|import| format!("{}: {import}", folder.display())));
    }
    assert!(found.is_empty(), "these imports lie on cycles:\n{}", found.join("\n"));
}

#[test]
fn rust_and_cuda_import_only_from_lower_layers() {
    let mut wrong = Vec::new();
    for (from, all) in imports(Path::new("src")).iter().filter(|(from, _)| !from.is_empty()) {
        let upward = all.iter().filter(|to| !to.first().is_some_and(|to| points_down(&from[0], to)));
        wrong.extend(upward.map(|to| format!("{} -> {}", from.join("::"), to.join("::"))));
    }
    for file in files_under(Path::new("src")) {
        let (text, from) = (fs::read_to_string(&file).unwrap(), file.iter().nth(1).unwrap().to_str().unwrap());
        let included = text.lines().filter_map(|line| line.strip_prefix("#include \""));
        let upward = included.filter(|to| !points_down(from, to.split('/').next().unwrap()));
        wrong.extend(upward.map(|to| format!("{} -> {to}", file.display())));
    }
    assert!(wrong.is_empty(), "these imports point up or sideways:\n{}", wrong.join("\n"));
}

#[test]
fn a_cycle_is_found_through_re_exports_and_inside_functions() {
    let source = tempfile::tempdir().unwrap();
    let write = |name: &str, text: &str| fs::write(source.path().join(name), text).unwrap();
    write("lib.rs", "mod a; mod b; pub use a::A;");
    write("a.rs", "use crate::{b::{self, B}}; pub struct A(B);");
    write("b.rs", "pub struct B; #[cfg(test)] mod tests { use crate::A; }");
    assert_eq!(cycles(&imports(source.path())), [""; 0]);
    write("b.rs", "pub struct B; fn f() { crate::A(B); }");
    assert_eq!(cycles(&imports(source.path())), ["a -> b", "b -> a"]);
}

/// A launch cannot ask the catalogue, which lies above it. It only refuses a variant that its own type does not list.
#[test]
fn the_catalogue_lists_every_type_of_kernel() {
    let catalogue = fs::read_to_string("src/catalogue.rs").unwrap();
    for file in files_under(Path::new("src")).iter().filter(|file| !file.starts_with("src/gemm/cpu")) {
        let text = fs::read_to_string(file).unwrap();
        for name in
            text.split(|c: char| !c.is_alphanumeric()).filter(|word| word.ends_with("Kernel") && *word != "Kernel")
        {
            let is_listed =
                [format!("all::<{name}>"), format!("[{name}.source()]")].iter().any(|entry| catalogue.contains(entry));
            assert!(is_listed, "{name} of {} is not listed", file.display());
        }
    }
}
