//! A small part of the grid that still reaches every kernel, and every source file in every cell.

use std::collections::{BTreeMap, HashMap};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};

use expertway_jit::Source;

/// The `.cu` file of which `source` is a variant.
fn file_of(source: &Source) -> &str {
    source.text.split('"').find(|quoted| quoted.ends_with(".cu")).unwrap_or(&source.name)
}

/// Breaks ties the same way in every run, but with no pattern that could line up with the order of the variants.
fn scramble(value: impl Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::default().hash_one(value)
}

/// Chooses `(cell, kernel)` indices into `cells`, in order.
pub fn cover(cells: &[Vec<Source>]) -> Vec<(usize, usize)> {
    let mut places_by_name: BTreeMap<&str, Vec<(usize, usize)>> = BTreeMap::new();
    let mut places_by_file: BTreeMap<(usize, &str), Vec<(usize, usize)>> = BTreeMap::new();
    for (cell, sources) in cells.iter().enumerate() {
        for (kernel, source) in sources.iter().enumerate() {
            places_by_name.entry(&source.name).or_default().push((cell, kernel));
            places_by_file.entry((cell, file_of(source))).or_default().push((cell, kernel));
        }
    }
    let group = |&(cell, kernel): &(usize, usize)| (cell, file_of(&cells[cell][kernel]));
    let mut load: HashMap<(usize, &str), usize> = HashMap::new();
    let mut chosen = Vec::new();
    for places in places_by_name.values() {
        let least_loaded = places.iter().min_by_key(|&place| (load.get(&group(place)).copied(), scramble(place)));
        chosen.extend(least_loaded.inspect(|place| *load.entry(group(place)).or_default() += 1));
    }
    for (_, places) in places_by_file.iter().filter(|(group, _)| !load.contains_key(group)) {
        chosen.extend(places.iter().min_by_key(|&place| scramble(place)));
    }
    chosen.sort();
    chosen
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use expertway::internal::kernel_sources;
    use expertway_jit::{Arch, GpuInfo};

    use super::*;

    #[test]
    fn a_sample_reaches_every_kernel_and_every_file_of_every_cell() {
        let of_arch = |&arch: &u32| kernel_sources(&GpuInfo::typical(Arch(arch)).unwrap());
        let mut cells: Vec<_> = [75, 80, 90, 120].repeat(5).iter().map(of_arch).collect();
        cells[3].clear();
        let all: Vec<_> = (0..cells.len()).flat_map(|cell| (0..cells[cell].len()).map(move |at| (cell, at))).collect();
        let reach = |places: &[(usize, usize)]| -> (BTreeSet<_>, BTreeSet<_>) {
            places.iter().map(|&(cell, at)| (&cells[cell][at].name, (cell, file_of(&cells[cell][at])))).unzip()
        };
        let chosen = cover(&cells);
        assert_eq!(reach(&chosen), reach(&all));
        let files: BTreeSet<_> = reach(&chosen).1.into_iter().map(|(_, file)| file).collect();
        // The kernel that is linked to NVSHMEM is checked apart from the cells.
        let is_compiled = |name: &&str| name.ends_with(".cu") && !name.ends_with("mailbox.cu");
        assert_eq!(files, cells[0][0].headers.iter().map(|file| file.name).filter(is_compiled).collect());
        // A file needs a compilation for each of its kernels, and one for each of its cells.
        let needs = |file: &str| {
            let own: Vec<_> = all.iter().copied().filter(|&(cell, at)| file_of(&cells[cell][at]) == file).collect();
            let (names, places) = reach(&own);
            names.len().max(places.len())
        };
        let least: usize = cells.iter().flatten().map(file_of).collect::<BTreeSet<_>>().into_iter().map(needs).sum();
        assert!(chosen.len() <= least + least / 20, "{} of {}, and at least {least}", chosen.len(), all.len());
    }
}
