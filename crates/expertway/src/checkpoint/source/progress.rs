//! A progress bar on standard error, drawn only when that is a terminal.

/// Shows a bar for `bytes` until the result is dropped. The result advances it by a number of bytes.
#[cfg(feature = "progress")]
pub fn progress_bar(label: &'static str, bytes: usize) -> impl Fn(usize) {
    use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

    let hidden = super::hub::flag("HF_HUB_DISABLE_PROGRESS_BARS");
    let style = ProgressStyle::with_template("reading {msg} {wide_bar} {bytes}/{total_bytes}, {eta} left");
    let bar = if hidden { ProgressBar::hidden() } else { ProgressBar::new(bytes as u64) };
    let bar = bar.with_style(style.expect("the template is valid")).with_finish(ProgressFinish::AndClear);
    bar.set_message(label);
    move |bytes| bar.inc(bytes as u64)
}

#[cfg(not(feature = "progress"))]
pub fn progress_bar(_label: &'static str, _bytes: usize) -> impl Fn(usize) {
    |_| ()
}
