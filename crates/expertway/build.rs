//! Embeds every CUDA file under `src`, and writes the Rust twins of their types. Nothing is compiled here.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;
use std::path::Path;
use std::{env, fs};

use regex_lite::Regex;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

/// The text that `src/params.rs` includes. A struct that is misread here fails the compilation of its kernels.
fn twins(cuda: &str) -> Result<String> {
    let cuda = &*Regex::new("//.*")?.replace_all(cuda, "");
    let marked = Regex::new(r"(?ms)^struct (?:alignas\(\d+\) )?EW_REPR_C (\w+) \{(.*?)^\};")?;
    let declaration = Regex::new(r"(?m)^    (?:const )?(\w+)([* ][\w*\[\], ]+);")?;
    let declarator = Regex::new(r"(\w+)((?:\[\w+\])*)$")?;
    let structs: BTreeMap<&str, &str> = marked.captures_iter(cuda).map(|found| found.extract::<2>().1.into()).collect();
    let mut rust = String::new();
    for (name, body) in &structs {
        let (mut fields, mut named) = (String::new(), BTreeSet::new());
        for (_, [base, declarators]) in declaration.captures_iter(body).map(|found| found.extract()) {
            named.extend(structs.contains_key(base).then_some(base));
            for text in declarators.split(',') {
                let (_, [field, sizes]) = declarator.captures(text).ok_or(format!("{name} has `{text}`"))?.extract();
                let element = match base {
                    _ if text.contains('*') => "u64",
                    _ if structs.contains_key(base) => base,
                    "u8" | "u16" | "u32" | "u64" | "i64" | "TensorMap" => base,
                    "int" => "i32",
                    "float" => "f32",
                    _ if cuda.contains(&format!(" {base} : u32 {{")) => "u32",
                    _ => Err(format!("{name}::{field} is a {base}, but must be a number, a u32 enum or EW_REPR_C"))?,
                };
                let sizes = sizes.rsplit(['[', ']']).filter(|size| !size.is_empty());
                write!(fields, "{field}: {}, ", sizes.fold(element.to_owned(), |of, size| format!("[{of}; {size}]")))?;
            }
        }
        writeln!(rust, "params!({name} {{ {fields}}} names [{}]);", Vec::from_iter(named).join(", "))?;
    }
    let variant = Regex::new(r"\bk([A-Z]\w*)")?;
    for found in Regex::new(r"(?s)enum class EW_REPR_C (\w+) : u32 \{(.*?)\};")?.captures_iter(cuda) {
        let variants: String = variant.captures_iter(&found[2]).map(|name| format!("{}, ", &name[1])).collect();
        writeln!(rust, "params!(enum {} {{ {variants}}});", &found[1])?;
    }
    for found in Regex::new(r"(?m)^constexpr u32 (\w+) = (\d+);")?.captures_iter(cuda) {
        if rust.contains(&format!("; {}]", &found[1])) {
            writeln!(rust, "pub(crate) const {}: usize = {};", &found[1], &found[2])?;
        }
    }
    Ok(rust)
}

fn main() -> Result<()> {
    println!("cargo::rerun-if-changed=src");
    let (mut headers, mut cuda) = (String::new(), String::new());
    for file in glob::glob("src/**/*.cu")?.chain(glob::glob("src/**/*.cuh")?) {
        let file = file?;
        let (name, text) = (file.strip_prefix("src")?, fs::read_to_string(&file)?);
        writeln!(headers, "Header {{ name: {name:?}, text: {text:?} }},")?;
        cuda += &text;
    }
    let out = env::var("OUT_DIR")?;
    fs::write(Path::new(&out).join("headers.rs"), format!("&[\n{headers}]"))?;
    Ok(fs::write(Path::new(&out).join("params.rs"), twins(&cuda)?)?)
}
