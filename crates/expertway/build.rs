//! Embeds every CUDA file under `src`, by the path that `#include` gives it. Nothing is compiled here.

use std::fmt::Write;
use std::path::{Path, PathBuf};
use std::{env, fs, io};

fn cuda_files(folder: &Path, found: &mut Vec<PathBuf>) -> io::Result<()> {
    for entry in fs::read_dir(folder)? {
        let path = entry?.path();
        if path.is_dir() {
            cuda_files(&path, found)?;
        } else if path.extension().is_some_and(|extension| extension == "cu" || extension == "cuh") {
            found.push(path);
        }
    }
    Ok(())
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=src");
    let mut files = Vec::new();
    cuda_files(Path::new("src"), &mut files)?;
    files.sort();
    let mut list = String::from("&[\n");
    for file in files {
        let name = file.strip_prefix("src")?.display().to_string();
        let text = format!("include_str!(concat!(env!(\"CARGO_MANIFEST_DIR\"), \"/src/\", {name:?}))");
        writeln!(list, "Header {{ name: {name:?}, text: {text} }},")?;
    }
    Ok(fs::write(Path::new(&env::var("OUT_DIR")?).join("headers.rs"), list + "]")?)
}
