//! One rank's calls for a case, in steps that a test can interleave, each checked against the reference.

use expertway::{Combine, DType, Dispatch, ExchangeRoute, ExpertGroup, Received, Result, SentCombine, SentDispatch};

use crate::case::Case;
use crate::ranks::{Array, Rank, encode};

#[derive(Clone, Copy)]
pub struct Trip<'a> {
    pub rank: &'a Rank,
    pub group: &'a ExpertGroup,
    pub case: &'a Case,
}

pub type Route = ExchangeRoute<'static>;

/// What a dispatch has written.
pub struct Dispatched {
    pub route: Route,
    pub x: Array,
    scales: Array,
    pub ids: Array,
    weights: Array,
    counts: Array,
    offsets: Array,
}

impl Trip<'_> {
    fn array(&self, dtype: DType, shape: &[usize], values: impl IntoIterator<Item = f32>) -> Array {
        self.rank.array(dtype, shape, &encode(dtype, values))
    }

    /// A row for each of this rank's tokens.
    fn tokens(&self, dtype: DType, purpose: char, slot: usize, width: usize) -> Array {
        let (case, me) = (self.case, self.rank.number);
        let rows = (0..case.tokens[me]).flat_map(|token| case.numbers(purpose, (me, token, slot), width));
        self.array(dtype, &[case.tokens[me], width], rows)
    }

    fn slot_weights(&self, purpose: char) -> Array {
        let (case, me) = (self.case, self.rank.number);
        self.array(DType::F32, &[case.tokens[me], case.top_k], case.slots(me).map(|entry| case.weight(purpose, entry)))
    }

    /// `purpose` chooses the values.
    pub fn send(&self, purpose: char, along: Option<&Route>) -> Result<SentDispatch<'static, 'static>> {
        let (case, me) = (self.case, self.rank.number);
        let x = self.tokens(case.fp8_scales.map_or(case.dtype, |_| DType::F8E4M3), purpose, 0, case.width).view();
        let ids = self.array(
            case.id_dtype,
            &[case.tokens[me], case.top_k],
            case.slots(me).map(|entry| case.id(entry) as f32),
        );
        let dispatch = match (along, case.alignment) {
            (Some(route), _) => Dispatch::along(x, route),
            (None, Some(alignment)) => Dispatch::new(x, ids.view()).by_expert(alignment),
            (None, None) => Dispatch::new(x, ids.view()),
        };
        let scales =
            case.fp8_scales.filter(|&count| count > 0).map(|count| self.tokens(DType::F32, purpose, 1, count).view());
        let dispatch = dispatch
            .cast(case.cast)
            .scales(scales)
            .topk_weights(case.weighted.then(|| self.slot_weights(purpose).view()));
        let memory = self.rank.stale(DType::U8, &[dispatch.route_bytes(self.group)]);
        dispatch.send(self.group, &self.rank.device, memory.view_mut())
    }

    pub fn receive(&self, sent: SentDispatch<'static, 'static>) -> Result<Dispatched> {
        let (case, rank, arrival) = (self.case, self.rank, sent.arrive(&self.rank.device)?);
        let (rows, experts, by_token) = (arrival.rows(), self.group.local_experts().len(), case.alignment.is_none());
        let (x, scales) =
            (rank.stale(arrival.dtype(), &[rows, case.width]), rank.stale(DType::F32, &[rows, arrival.scales()]));
        let slots = &[rows, case.top_k][..1 + usize::from(by_token)];
        let (ids, weights) = (rank.stale(case.id_dtype, slots), rank.stale(DType::F32, slots));
        let lengths = [experts, 1 + if by_token { self.group.ranks() } else { experts }];
        let [counts, offsets] = lengths.map(|length| rank.stale(case.id_dtype, &[length]));
        let received = Received::new(x.view_mut())
            .scales((arrival.scales() > 0).then(|| scales.view_mut()))
            .ids(by_token.then(|| ids.view_mut()))
            .topk_weights(case.weighted.then(|| weights.view_mut()))
            .counts(counts.view_mut())
            .offsets(offsets.view_mut());
        let memory = rank.stale(DType::U8, &[arrival.route_bytes()]);
        Ok(Dispatched {
            route: arrival.receive(&rank.device, received, memory.view_mut())?,
            x,
            scales,
            ids,
            weights,
            counts,
            offsets,
        })
    }

    /// `lost` are the ranks that have been masked since the route was made.
    pub fn check_dispatch(&self, purpose: char, dispatched: &Dispatched, lost: &[usize]) -> Result<()> {
        let (case, me) = (self.case, self.rank.number);
        self.rank.synchronize();
        self.group.check()?;
        let ((mut rows, offsets, counts), experts) = (case.rows_of(me), case.experts_of(me));
        assert_eq!(experts, self.group.local_experts());
        for (got, want) in [(&dispatched.offsets, offsets), (&dispatched.counts, counts)] {
            assert_eq!(got.bytes(), encode(case.id_dtype, want.into_iter().map(|n| n as f32)), "{case:?}");
        }
        let (used, total) = (rows.len(), dispatched.route.rows());
        assert!(used <= total);
        rows.resize(total, None);
        let (mut x, mut scales, mut ids, mut weights) = (Vec::new(), Vec::new(), Vec::new(), Vec::new());
        for (index, entry) in rows.into_iter().map(|row| row.filter(|entry| !lost.contains(&entry.0))).enumerate() {
            if let Some((source, token, _)) = entry {
                let arrived = case.arrives_as(purpose, source, token);
                x.extend(arrived.0);
                scales.extend(encode(DType::F32, arrived.1));
            }
            for (want, got) in
                [(&mut x, &dispatched.x), (&mut scales, &dispatched.scales)].into_iter().filter(|_| entry.is_none())
            {
                want.resize((index + 1) * got.bytes().len() / total, 0);
            }
            for slot in 0..if case.alignment.is_some() { 1 } else { case.top_k } {
                let entry = entry.map(|(source, token, first)| (source, token, first + slot));
                let entry = entry.filter(|&entry| experts.contains(&(case.id(entry) as usize)));
                ids.push(entry.map_or(-1, |entry| case.id(entry) - experts.start as i64) as f32);
                weights.push(entry.map_or(0.0, |entry| case.weight(purpose, entry)));
            }
        }
        assert!(dispatched.x.bytes() == x, "rows of rank {me} in {case:?}");
        assert!(dispatched.scales.bytes() == scales, "scales of rank {me} in {case:?}");
        assert!(
            case.alignment.is_some() || dispatched.ids.bytes() == encode(case.id_dtype, ids),
            "ids of rank {me} in {case:?}"
        );
        assert!(
            !case.weighted || dispatched.weights.bytes() == encode(DType::F32, weights),
            "weights of rank {me} in {case:?}"
        );
        Ok(())
    }

    /// Padding and unused rows are NaN.
    pub fn send_back(&self, route: &Route) -> Result<SentCombine<'static>> {
        let (case, me) = (self.case, self.rank.number);
        let mut entries = case.rows_of(me).0;
        entries.resize(route.rows(), None);
        let rows =
            entries.iter().flat_map(|entry| entry.map_or(vec![f32::NAN; case.width], |entry| case.result(me, entry)));
        let rows = self.array(case.dtype, &[route.rows(), case.width], rows);
        let weights = entries.iter().map(|entry| entry.map_or(f32::NAN, |entry| case.weight('e', entry)));
        let bias = |index| (index < case.biases).then(|| self.tokens(case.dtype, 'b', index, case.width).view());
        Combine::new(rows.view(), route)
            .terms(case.terms)
            .row_weights(case.row_weights.then(|| self.array(DType::F32, &[route.rows()], weights).view()))
            .topk_weights(case.topk_weights.then(|| self.slot_weights('s').view()))
            .biases(bias(0), bias(1))
            .send(self.group, &self.rank.device)
    }

    pub fn output(&self) -> Array {
        self.rank.stale(self.case.dtype, &[self.case.tokens[self.rank.number], self.case.width])
    }

    /// Receives a combine into `out`, and checks it.
    pub fn finish_into(&self, sent: SentCombine<'static>, out: &Array) -> Result<()> {
        let (case, me) = (self.case, self.rank.number);
        sent.receive(&self.rank.device, out.view_mut())?;
        self.rank.synchronize();
        self.group.check()?;
        let owners: Vec<usize> =
            (0..case.tokens.len()).flat_map(|rank| case.experts_of(rank).map(move |_| rank)).collect();
        let want = encode(case.dtype, (0..case.tokens[me]).flat_map(|token| case.sum(&owners, me, token)));
        assert!(out.bytes() == want, "sums of rank {me} in {case:?}");
        Ok(())
    }

    pub fn dispatch(&self, purpose: char, along: Option<&Route>) -> Result<Route> {
        let dispatched = self.receive(self.send(purpose, along)?)?;
        self.check_dispatch(purpose, &dispatched, &[]).map(|()| dispatched.route)
    }

    pub fn combine(&self, route: &Route) -> Result<()> {
        self.finish_into(self.send_back(route)?, &self.output())
    }

    pub fn there_and_back(&self) -> Result<()> {
        self.rank.reuse_memory();
        self.combine(&self.dispatch('x', None)?)
    }
}
