//! A CPU call makes do with the threads that fit under a limit on addresses. The limit holds for the whole process, so
//! this file has one test.
#![cfg(target_os = "linux")]

use std::fs;

use expertway::{Device, Linear, Tensor, TensorMut, internal::set_cpu_threads};

fn status(key: &str) -> u64 {
    let text = fs::read_to_string("/proc/self/status").unwrap();
    text.lines().find_map(|line| line.strip_prefix(key)?.split_whitespace().next()?.parse().ok()).unwrap()
}

#[test]
fn a_call_uses_the_threads_that_fit() -> expertway::Result<()> {
    const SIDE: usize = 128;
    let (ones, mut y, device) = (vec![1f32; SIDE * SIDE], vec![0f32; SIDE * SIDE], Device::cpu());
    let call = Linear::new(Tensor::new(&ones, &[SIDE, SIDE])?, Tensor::new(&ones, &[SIDE, SIDE])?);
    let bytes = call.scratch_bytes(&device)?;
    let mut scratch = vec![0u8; bytes];
    let (threads, most) = (status("Threads:"), (status("VmSize:") << 10) + (400 << 20));
    // SAFETY: reads one struct.
    assert_eq!(unsafe { libc::setrlimit(libc::RLIMIT_AS, &libc::rlimit { rlim_cur: most, rlim_max: most }) }, 0);

    set_cpu_threads(1024);
    for _ in 0..3 {
        y.fill(0.0);
        call.run(&device, TensorMut::new(&mut y, &[SIDE, SIDE])?, TensorMut::new(&mut scratch, &[bytes])?)?;
        assert!(y.iter().all(|&sum| sum == SIDE as f32));
        assert!((1..200).contains(&(status("Threads:") - threads)));
    }
    assert!(Vec::<u8>::new().try_reserve_exact(16 << 20).is_ok(), "the threads have left nothing for the caller");
    Ok(())
}
