//! A progress bar on standard error, drawn only when that is a terminal.

pub struct Progress {
    #[cfg(feature = "progress")]
    bar: indicatif::ProgressBar,
}

#[cfg(feature = "progress")]
impl Progress {
    pub fn new(label: &'static str, bytes: usize) -> Self {
        use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

        if super::hub::flag("HF_HUB_DISABLE_PROGRESS_BARS") {
            return Self { bar: ProgressBar::hidden() };
        }
        let style = ProgressStyle::with_template("reading {msg} {wide_bar} {bytes}/{total_bytes}, {eta} left");
        let bar = ProgressBar::new(bytes as u64)
            .with_style(style.expect("the template is valid"))
            .with_message(label)
            .with_finish(ProgressFinish::AndClear);
        bar.tick();
        Self { bar }
    }

    pub fn advance(&self, bytes: usize) {
        self.bar.inc(bytes as u64);
    }
}

#[cfg(not(feature = "progress"))]
impl Progress {
    pub fn new(_label: &'static str, _bytes: usize) -> Self {
        Self {}
    }

    pub fn advance(&self, _bytes: usize) {}
}
