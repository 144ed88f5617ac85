//! Finds NVRTC and the CUDA driver at run time, compiles and caches kernels, and launches them.
