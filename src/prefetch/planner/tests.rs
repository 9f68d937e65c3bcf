use std::collections::HashSet;

use serde::Deserialize;

use super::*;

const READAHEAD: u64 = 512 << 10;
type TensorList = Vec<(String, u64, u64)>;

/// A planner on a link that delivers at once. What counts is how often a read finds nothing asked for yet.
struct Replay {
    planner: Planner,
    sizes: Vec<u64>,
    fetched: HashSet<(usize, u64)>,
    needed: HashSet<(usize, u64)>,
    surprises: u32,
}

impl Replay {
    fn new(mode: PrefetchMode, shards: &[TensorList]) -> Self {
        let mut planner = Planner::new(mode, shards.len(), READAHEAD);
        planner.set_rate((600 * MIB) as f64);
        let sizes: Vec<u64> = shards.iter().map(|list| list.iter().map(|tensor| tensor.2).max().unwrap()).collect();
        for (index, list) in shards.iter().enumerate() {
            let mut tensors = Tensors::default();
            list.iter().for_each(|(name, start, end)| tensors.add(name, *start..*end));
            planner.describe(index, sizes[index], Some(tensors));
        }
        let fetched = (0..shards.len()).map(|shard| (shard, 0)).collect();
        Self { planner, sizes, fetched, needed: HashSet::new(), surprises: 0 }
    }

    fn blocks(&self, shard: usize, bytes: &Range<u64>) -> Vec<(usize, u64)> {
        (bytes.start / MIB..bytes.end.min(self.sizes[shard]).div_ceil(MIB)).map(|block| (shard, block)).collect()
    }

    fn read(&mut self, shard: usize, bytes: Range<u64>) {
        let blocks = self.blocks(shard, &bytes);
        let missed = blocks.iter().any(|block| !self.fetched.contains(block));
        self.surprises += u32::from(missed);
        self.needed.extend(&blocks);
        self.fetched.extend(blocks);
        self.planner.read(shard, bytes, missed);
        for fetch in self.planner.take_plan() {
            assert!(fetch.bytes.start <= fetch.bytes.end, "{fetch:?}");
            self.fetched.extend(self.blocks(fetch.shard, &fetch.bytes));
        }
    }

    /// What the kernel asks for when a mapped tensor is read through.
    fn consume(&mut self, shard: usize, tensor: &(String, u64, u64)) {
        let end = (tensor.2 + MIB).min(self.sizes[shard]);
        ((tensor.1 & !4095).saturating_sub(READAHEAD)..end)
            .step_by(MIB as usize)
            .for_each(|at| self.read(shard, at..end.min(at + MIB)));
    }

    #[track_caller]
    fn expect(&self, case: &str, most_surprises: u32, most_waste: f64) {
        let waste = self.fetched.len() as f64 / self.needed.len() as f64;
        assert!(
            self.surprises <= most_surprises && waste <= most_waste,
            "{case}: {} surprises, {waste:.2} x the bytes",
            self.surprises
        );
    }
}

/// Laid out by name, as safetensors does.
fn file(names: impl Iterator<Item = String>, size: u64) -> TensorList {
    let names: std::collections::BTreeSet<String> = names.collect();
    (0..).zip(names).map(|(n, name)| (name, 1000 + n * size, 1000 + (n + 1) * size)).collect()
}

fn dense(layers: u64) -> TensorList {
    file(
        (0..layers).flat_map(|layer| ["down", "gate", "up"].map(|kind| format!("model.layers.{layer}.{kind}.weight"))),
        8 * MIB,
    )
}

#[derive(Deserialize)]
struct Trace {
    shards: Vec<TensorList>,
    /// Shard, start, length of each read, and the number of reads in a row. No reads is an open.
    warm: Vec<(usize, u64, u64, u64)>,
}

#[test]
fn the_first_pages_of_the_next_tensors_are_urgent_only_for_a_loader_that_touches_nothing_else() {
    let tensors = file((0..27).map(|n| format!("model.layers.{}.part{}.weight", n / 3, n % 3)), 32 * MIB);
    let urgent_starts = |touches_only_first_pages: bool| {
        let mut replay = Replay::new(PrefetchMode::Auto, std::slice::from_ref(&tensors));
        replay.planner.open(0);
        for tensor in &tensors[1..3] {
            match touches_only_first_pages {
                true => replay.planner.read(0, tensor.1 - READAHEAD..tensor.1 + READAHEAD, true),
                false => replay.consume(0, tensor),
            }
        }
        replay.planner.read(0, tensors[3].1 - READAHEAD..tensors[3].1 + READAHEAD, true);
        let urgent: Vec<_> =
            replay.planner.take_plan().into_iter().filter(|f| f.priority == Priority::Urgent).collect();
        tensors[4..].iter().filter(|tensor| urgent.iter().any(|fetch| fetch.bytes.contains(&tensor.1))).count()
    };
    assert_eq!(urgent_starts(true), tensors.len() - 4);
    assert_eq!(urgent_starts(false), 0);
}

#[test]
fn real_loaders_are_foreseen() {
    for (name, most_surprises, most_waste) in [
        ("load_file", 6, 1.0),
        ("numpy", 6, 1.0),
        ("transformers", 12, 1.0),
        ("torch_bin", 12, 1.0),
        ("ranks", 8, 1.0),
        ("direct", 12, 1.0),
        ("stage", 6, 1.25),
        ("headers", 0, 1.0),
    ] {
        let json = std::fs::read(format!("{}/tests/traces/{name}.json", env!("CARGO_MANIFEST_DIR"))).unwrap();
        let trace: Trace = serde_json::from_slice(&json).unwrap();
        let mut replay = Replay::new(PrefetchMode::Auto, &trace.shards);
        for (shard, start, length, count) in trace.warm {
            replay.planner.open(shard);
            (0..count).for_each(|n| replay.read(shard, start + n * length..start + (n + 1) * length));
        }
        replay.expect(name, most_surprises, most_waste);
    }
}

#[test]
fn a_whole_file_in_any_order_is_foreseen() {
    for seed in 0..20 {
        let mut tensors = dense(60);
        let mut replay = Replay::new(PrefetchMode::Auto, &[tensors.clone()]);
        match seed {
            0 => {}
            1 => tensors.reverse(),
            _ => fastrand::Rng::with_seed(seed).shuffle(&mut tensors),
        }
        tensors.iter().for_each(|tensor| replay.consume(0, tensor));
        replay.expect(&format!("seed {seed}"), 40, 1.0);
    }
}

#[test]
fn a_quarter_of_the_experts_costs_little_more() {
    let experts =
        |layer| (0..16).flat_map(move |e| ["w1", "w2", "w3"].map(|kind| format!("layers.{layer}.experts.{e}.{kind}")));
    let tensors = file((0..12).flat_map(experts), 4 * MIB);
    let mut rng = fastrand::Rng::with_seed(1);
    let same = [[0, 1, 2, 3], [4, 5, 6, 7], [12, 13, 14, 15], [1, 5, 9, 13]].map(|e| vec![e.to_vec(); 12]);
    let mixed = (0..4).map(|_| (0..12).map(|_| rng.choose_multiple(0..16, 4)).collect());
    for chosen in same.into_iter().chain(mixed) {
        let mut replay = Replay::new(PrefetchMode::Auto, std::slice::from_ref(&tensors));
        let is_chosen = |name: &str| {
            let numbers: Vec<usize> = name.split('.').filter_map(|part| part.parse().ok()).collect();
            chosen[numbers[0]].contains(&numbers[1])
        };
        tensors.iter().filter(|tensor| is_chosen(&tensor.0)).for_each(|tensor| replay.consume(0, tensor));
        replay.expect(&format!("{chosen:?}"), 110, 1.3);
    }
    let mut replay = Replay::new(PrefetchMode::Auto, std::slice::from_ref(&tensors));
    tensors.iter().for_each(|tensor| replay.consume(0, tensor));
    replay.expect("every expert", 12, 1.0);
}

/// What a rank reads of each 64 MiB tensor: its first page, and then its rows.
fn take_rows(replay: &mut Replay, tensor: &(String, u64, u64), rank: u64, ranks: u64) {
    let (start, rows) = (tensor.1, (tensor.2 - tensor.1) / ranks);
    if rank > 0 {
        replay.read(0, start & !4095..(start & !4095) + MIB);
    }
    replay.consume(0, &(String::new(), start + rank * rows, start + (rank + 1) * rows));
}

#[test]
fn a_rank_gets_its_rows_and_little_more() {
    let tensors = file((0..32).map(|layer| format!("layers.{layer}.up")), 64 * MIB);
    for (rank, ranks) in [(0, 2), (1, 2), (0, 8), (5, 8), (7, 8), (2, 4)] {
        let mut replay = Replay::new(PrefetchMode::Auto, std::slice::from_ref(&tensors));
        tensors.iter().for_each(|tensor| take_rows(&mut replay, tensor, rank, ranks));
        replay.expect(&format!("rank {rank} of {ranks}"), 6, 1.2);
    }
}

#[test]
fn columns_and_several_ranks_get_whole_tensors() {
    let tensors = file((0..16).flat_map(|layer| ["down", "up"].map(|kind| format!("layers.{layer}.{kind}"))), 64 * MIB);
    let mut replay = Replay::new(PrefetchMode::Auto, std::slice::from_ref(&tensors));
    for tensor in &tensors {
        if tensor.0.ends_with("down") { replay.consume(0, tensor) } else { take_rows(&mut replay, tensor, 3, 8) }
    }
    replay.expect("columns of one kind and rows of another", 6, 1.25);
    for lag in [0, 3] {
        let mut replay = Replay::new(PrefetchMode::Auto, std::slice::from_ref(&tensors));
        for step in 0..tensors.len() + 3 * lag {
            for rank in 0..4 {
                if let Some(tensor) = step.checked_sub(rank * lag).and_then(|number| tensors.get(number)) {
                    take_rows(&mut replay, tensor, rank as u64, 4);
                }
            }
        }
        replay.expect(&format!("four ranks, {lag} tensors apart"), 16, 1.0);
    }
}

#[test]
fn a_file_of_tiny_tensors_or_none_is_read_ahead() {
    for tensors in [file((0..250_000).map(|n| format!("t{n}")), 4096), vec![("blob".to_owned(), 0, 1 << 30)]] {
        let mut replay = Replay::new(PrefetchMode::Auto, &[tensors]);
        replay.consume(0, &(String::new(), 0, 250_000 * 4096));
        replay.expect("sequential", 8, 1.1);
    }
}

#[test]
fn the_modes_keep_their_word() {
    let shards = [dense(8), dense(8), dense(8), dense(8)];
    let fetched_in_last = |mode| {
        let mut replay = Replay::new(mode, &shards);
        replay.planner.open(0);
        shards[0].iter().for_each(|tensor| replay.consume(0, tensor));
        (replay.planner.is_whole(3), replay.fetched.len() - replay.needed.len() == 3)
    };
    assert_eq!(
        [PrefetchMode::Auto, PrefetchMode::Model, PrefetchMode::Tensor, PrefetchMode::Off].map(fetched_in_last),
        [(true, false), (true, false), (false, false), (false, true)]
    );
}

#[test]
fn any_reads_of_any_header_give_a_sane_plan() {
    for seed in 0..300 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut tensor = |_| {
            let start = rng.u64(..90 * MIB);
            (
                format!("l.{}.experts.{}.w", rng.u32(..4) * 1_400_000_000, rng.u8(..3)),
                start,
                start + rng.u64(..10 * MIB),
            )
        };
        let shards: Vec<TensorList> = (0..3).map(|_| (0..20).map(&mut tensor).collect()).collect();
        let mut replay = Replay::new(PrefetchMode::Auto, &shards);
        for _ in 0..60 {
            let (shard, start) = (rng.usize(..3), rng.u64(..100 * MIB));
            replay.read(shard, start..start + rng.u64(..MIB));
        }
        assert!(replay.needed.is_subset(&replay.fetched));
    }
}
