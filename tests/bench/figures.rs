//! How measurements are summed up.

use std::fmt;
use std::time::Instant;

use crate::world::World;

pub fn milliseconds(start: Instant) -> f64 {
    start.elapsed().as_secs_f64() * 1000.0
}

/// A script's time, which includes starting a shell, and its output.
pub fn timed(world: &World, script: &str) -> (f64, String) {
    let start = Instant::now();
    let output = world.sh(script).ok();
    (milliseconds(start), output)
}

/// Prints a line for each figure that `round` gives.
pub fn print_rounds(rounds: usize, round: impl Fn(usize) -> Vec<(&'static str, f64)>) {
    let all: Vec<_> = (0..rounds).map(round).collect();
    for (index, (name, _)) in all[0].iter().enumerate() {
        let mut times = Times::default();
        all.iter().for_each(|round| times.add(round[index].1));
        println!("| {name} | {times} |");
    }
}

/// Milliseconds, in order.
#[derive(Clone, Default)]
pub struct Times(Vec<f64>);

impl Times {
    pub fn add(&mut self, time: f64) {
        self.0.insert(self.0.partition_point(|other| *other < time), time);
    }

    pub fn median(&self) -> f64 {
        self.0[self.0.len() / 2]
    }
}

impl fmt::Display for Times {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{:.0}", self.median())?;
        if let [least, .., most] = self.0[..] { write!(f, " ({least:.0}-{most:.0})") } else { Ok(()) }
    }
}

pub fn geometric_mean(ratios: &[f64]) -> f64 {
    (ratios.iter().map(|ratio| ratio.ln()).sum::<f64>() / ratios.len() as f64).exp()
}
