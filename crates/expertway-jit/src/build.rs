//! From sources to images: the cache first, then the compiler.

use crate::source::{Digest256, digest};
use crate::{GpuInfo, Nvrtc, Result, Source, Version, cache, parallel_map};

pub(crate) fn images(sources: &[(Digest256, &Source)], gpu: &GpuInfo, driver: Version) -> Result<Vec<Vec<u8>>> {
    if sources.is_empty() {
        return Ok(Vec::new());
    }
    let (nvrtc, target) = Nvrtc::find(gpu.arch, Some(driver))?;
    let image = |(source_digest, source): &(Digest256, &Source)| {
        let key = digest([source_digest, format!("{} {target}", nvrtc.version()).as_bytes()]);
        if let Some(image) = cache::read(&key) {
            return Ok(image);
        }
        let image = nvrtc.compile_for(source, gpu.source_arch, target)?.image;
        cache::write(&key, &image);
        Ok(image)
    };
    parallel_map(sources, image).into_iter().collect()
}
