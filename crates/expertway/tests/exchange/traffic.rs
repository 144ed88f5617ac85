//! What a low-latency dispatch and combine send over the simulated network, with DeepSeek-V3's routing.

use std::collections::BTreeSet;
use std::time::Duration;

use expertway::internal::deep_ep::{
    Capacity, CombineExtras, DispatchExtras, ReceivedExtras, StepOptions, config_in_bytes,
};
use expertway::{
    Combine, DType, Device, Dispatch, ExpertGroup, Memory, Received, Tensor, TensorMut, Terms, Transport, bf16,
};

use crate::Random;
use crate::ranks::{Platform, try_ranks};

const EXPERTS: usize = 256;
const TOP_K: usize = 8;
const TOKENS: usize = 128;
const NODE_RANKS: usize = 8;

/// Zeros that take no memory until they are written.
struct Lazy(Vec<u64>, DType, Vec<usize>);

impl Lazy {
    fn new(dtype: DType, shape: &[usize]) -> Self {
        Self(vec![0; (shape.iter().product::<usize>() * dtype.bytes()).div_ceil(8) + 1], dtype, shape.to_vec())
    }

    fn address(&mut self) -> usize {
        self.0.as_mut_ptr().expose_provenance()
    }

    fn view(&mut self) -> Tensor<'static> {
        // SAFETY: the test keeps each array for as long as an exchange uses it.
        unsafe { Tensor::from_raw(Memory::Host, self.address(), self.1, &self.2, None) }.unwrap()
    }

    fn view_mut(&mut self) -> TensorMut<'static> {
        // SAFETY: as above.
        unsafe { TensorMut::from_raw(Memory::Host, self.address(), self.1, &self.2, None) }.unwrap()
    }

    fn values<T>(&mut self) -> &mut [T] {
        // SAFETY: callers name the array's own type.
        unsafe { std::slice::from_raw_parts_mut(self.0.as_mut_ptr().cast(), self.2.iter().product()) }
    }
}

/// Each token's experts, which are uniform and all different.
fn routing(rank: usize) -> Vec<usize> {
    let (mut random, mut experts) = (Random::of(&[rank]), Vec::from_iter(0..EXPERTS));
    let mut draw = |slot: usize| {
        experts.swap(slot, slot + random.below(EXPERTS - slot));
        experts[slot]
    };
    (0..TOKENS * TOP_K).map(|slot| draw(slot % TOP_K)).collect()
}

/// The bytes that this rank sends in a dispatch with a cast, and in the combine that follows.
fn exchange(group: &ExpertGroup, hidden: usize) -> [u64; 2] {
    let allocate = |bytes, _| {
        let mut memory = Lazy::new(DType::U8, &[bytes]);
        Ok((memory.address(), Box::new(memory) as _))
    };
    // SAFETY: the memory is new, and the CPU has finished with it when its owner is dropped.
    let device = &unsafe { Device::cpu().with_allocator(allocate) };
    let sent = || group.statistics(device).unwrap().network_bytes;
    let (share, held, experts) = (group.ranks() * TOKENS, EXPERTS / group.ranks(), routing(group.rank()));
    let (mut x, mut ids) = (Lazy::new(DType::BF16, &[TOKENS, hidden]), Lazy::new(DType::I64, &[TOKENS, TOP_K]));
    ids.values().copy_from_slice(&experts);

    let capacity =
        Capacity { batch: TOKENS, likely_batch: TOKENS, tokens: share, rows: held * share, expert_rows: share };
    let options = StepOptions { one_round: true, ..Default::default() };
    let extras = DispatchExtras { experts: Some(EXPERTS), capacity: Some(capacity), options, ..Default::default() };
    let dispatch = Dispatch::new(x.view(), ids.view()).cast(true).by_expert(1).extras(extras);
    let mut first_memory = Lazy::new(DType::U8, &[dispatch.route_bytes(group)]);
    let arrival = dispatch.send(group, device, first_memory.view_mut()).unwrap().arrive(device).unwrap();
    let (mut second_memory, mut counts) =
        (Lazy::new(DType::U8, &[arrival.route_bytes()]), Lazy::new(DType::I32, &[held]));
    let route = {
        let mut rows = Lazy::new(DType::F8E4M3, &[held * share, hidden]);
        let mut scales = Lazy::new(DType::F32, &[held * share, arrival.scales()]);
        let received = Received::new(rows.view_mut()).scales(scales.view_mut()).counts(counts.view_mut());
        let received = received.extras(ReceivedExtras { leaves_gaps: true, ..Default::default() });
        arrival.receive(device, received, second_memory.view_mut()).unwrap()
    };
    let dispatched = sent();

    // Each expert answers with its own number, in the last column.
    let (mut rows, mut weights) =
        (Lazy::new(DType::BF16, &[held * share, hidden]), Lazy::new(DType::F32, &[TOKENS, TOP_K]));
    for (local, &count) in counts.values::<i32>().iter().enumerate() {
        let answer = bf16::from_f32((group.rank() * held + local) as f32);
        (0..count as usize).for_each(|row| rows.values()[(local * share + row + 1) * hidden - 1] = answer);
    }
    weights.values().fill(0.5f32);
    let extras = CombineExtras { ids: Some(ids.view()), by_node: true, options, ..Default::default() };
    let combine = Combine::new(rows.view(), &route).terms(Terms::Slots).topk_weights(weights.view()).extras(extras);
    combine.run(group, device, x.view_mut()).unwrap();
    for (row, experts) in x.values::<bf16>().chunks(hidden).zip(experts.chunks(TOP_K)) {
        assert_eq!(row[hidden - 1], bf16::from_f32(0.5 * experts.iter().sum::<usize>() as f32));
    }
    [dispatched, sent() - dispatched]
}

fn sends_only_real_rows(ranks: usize, hidden: usize) {
    let node_of = |expert: &usize| expert / (EXPERTS / ranks) / NODE_RANKS;
    let config = config_in_bytes(4 * TOKENS * TOP_K * hidden, false).transport(Transport::Simulated);
    let config = |rank| config.timeout(Duration::from_secs(300)).node((rank / NODE_RANKS) as u64);
    try_ranks(Platform::Cpu, ranks, config, |rank, group| {
        let (sent, home) = (exchange(&group.unwrap(), hidden), rank.number / NODE_RANKS);
        // A token goes to each of its other nodes once. A relay rank sends back a row for each slot of its sources.
        let nodes = |token: &[usize]| BTreeSet::from_iter(token.iter().map(node_of).filter(|&node| node != home)).len();
        let leaving: usize = routing(rank.number).chunks(TOP_K).map(nodes).sum();
        let sources = (rank.number % NODE_RANKS..ranks).step_by(NODE_RANKS).filter(|&source| source != rank.number);
        let returning = sources.flat_map(routing).filter(|expert| node_of(expert) == home).count();
        let real = [leaving * (hidden + 4 * hidden / 128), returning * 2 * hidden];
        let ratios = [0, 1].map(|phase| sent[phase] as f64 / real[phase] as f64);
        if rank.number == 0 {
            println!("{ranks} ranks: rank 0 has sent {sent:?} bytes, which is {ratios:.3?} times its real rows");
        }
        assert!(ratios.iter().all(|ratio| (1.0..=1.1).contains(ratio)), "rank {}: {ratios:?}", rank.number);
    });
}

/// Narrower rows leave less room for all that is sent beside them.
#[test]
fn narrow_rows_cross_without_padding() {
    [16, 64].into_iter().for_each(|ranks| sends_only_real_rows(ranks, 1024));
}

#[test]
#[ignore = "needs 20 GB of memory"]
fn deepseek_v3_crosses_without_padding() {
    [16, 32, 64, 128, 256].into_iter().for_each(|ranks| sends_only_real_rows(ranks, 7168));
}
