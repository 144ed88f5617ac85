//! Sending tokens to the ranks that hold their experts.

use std::marker::PhantomData;

use super::config::{Sizes, check_experts};
use super::deep_ep::{Capacity, StepOptions};
use super::group::ExpertGroup;
use super::group::call::{Call, Crossing};
use super::layout::{Comm, Header, Kind, Operands, ScaleFormat, Step, Tables, TokenLayout, movable_rows};
use super::receive::{SentDispatch, has_exact_sizes};
use super::route::ExchangeRoute;
use crate::base::{Activation, Memory, Result, Scratch, Tensor, TensorMut, require, setters};
use crate::numeric::{BLOCK, DType, dtype_code};
use crate::runtime::{Argument, Device, FLOATS, INDICES, MAX_ROWS, MAX_TOP_K, check_ids, check_top_k, compute_dtypes};

/// Far more than any GEMM asks for.
const MAX_ALIGNMENT: usize = 1 << 16;

/// Sends each token to the ranks that hold its experts.
///
/// By default a token arrives once on each such rank, in the order of source ranks and then of their tokens. A slot is
/// skipped if its id is negative or equals the number of experts. A larger id is an error.
#[derive(Clone, Debug)]
pub struct Dispatch<'a, 'r> {
    x: Tensor<'a>,
    routing: Routing<'a, 'r>,
    topk_weights: Option<Tensor<'a>>,
    scales: Option<Tensor<'a>>,
    cast: bool,
    alignment: Option<usize>,
    extras: DispatchExtras<'a>,
}

/// Internal options of a [`Dispatch`]. Along a route, only `options`, `label` and `scale_format` apply.
#[derive(Clone, Copy, Debug, Default)]
pub struct DispatchExtras<'a> {
    /// The experts of all ranks, in a group that is sized in bytes.
    pub experts: Option<usize>,
    /// Without it, the host waits for exact sizes.
    pub capacity: Option<Capacity>,
    /// What counts are rounded up to in `ReceivedExtras::expert_ends`, where each token has one row.
    pub rounding: Option<usize>,
    /// A dispatch layout that routes the tokens: where each goes, as bytes `[T, ranks]`, and this rank's slots for each
    /// expert, as integers `[experts]`. The ids are then only carried along, and may have no columns.
    pub destinations: Option<(Tensor<'a>, Tensor<'a>)>,
    /// Must be the same on every rank.
    pub label: u32,
    /// The number of the layer that takes the rows, or 0. Ranks that give one must give the same.
    pub layer: u32,
    /// That layer's activation, which ranks compare in the same way.
    pub activation: Option<Activation>,
    /// The format of the scales that a cast makes.
    pub scale_format: ScaleFormat,
    /// Masks, wait statistics and the limit on rounds.
    pub options: StepOptions<'a>,
}

#[derive(Clone, Debug)]
#[allow(clippy::large_enum_variant, reason = "there is one for each call")]
enum Routing<'a, 'r> {
    Ids(Tensor<'a>),
    Route(ExchangeRoute<'r>),
}

impl<'a, 'r> Dispatch<'a, 'r> {
    /// `x` is `[T, H]`, in a type that the device multiplies or in FP8. `ids`, `[T, k]`, counts the experts of all
    /// ranks.
    pub fn new(x: Tensor<'a>, ids: Tensor<'a>) -> Self {
        Self::on(x, Routing::Ids(ids))
    }

    /// Sends `x` into the same rows as the dispatch that made `route`. The host does not wait.
    pub fn along(x: Tensor<'a>, route: &ExchangeRoute<'r>) -> Self {
        Self::on(x, Routing::Route(route.clone()))
    }

    fn on(x: Tensor<'a>, routing: Routing<'a, 'r>) -> Self {
        Self { x, routing, topk_weights: None, scales: None, cast: false, alignment: None, extras: Default::default() }
    }

    setters! {
        /// Carries a weight for each slot, `[T, k]`. They arrive as `f32`.
        pub fn topk_weights(topk_weights: impl Into<Option<Tensor<'a>>>);
        /// Carries the scales of an FP8 `x`: `f32`, `[T, any number]`.
        pub fn scales(scales: impl Into<Option<Tensor<'a>>>);
        /// Casts `x` to FP8 on the way, with a scale for each 128 elements of a row.
        pub fn cast(cast: bool);
        /// Gives each slot a row of its own, sorted by expert. Each expert's rows are padded with zeros to a multiple
        /// of `alignment`.
        pub fn by_expert(alignment: usize);
        #[doc(hidden)]
        pub fn extras(extras: DispatchExtras<'a>);
    }

    /// The size of the memory that [`send`](Self::send) needs.
    pub fn route_bytes(&self, group: &ExpertGroup) -> usize {
        let Routing::Ids(ids) = &self.routing else { return 0 };
        let comm = self.comm(group.0.world).unwrap_or(group.0.world);
        let slots = match self.extras.destinations {
            Some(_) => ids.shape().first().map_or(0, |tokens| tokens.saturating_mul(destination_slots(&comm))),
            None => ids.shape().iter().fold(1, |slots: usize, &size| slots.saturating_mul(size)),
        };
        Scratch::measure(|scratch| Tables::for_sending(scratch, &comm, slots.min(MAX_ROWS), 0))
    }

    /// The group's ranks with this call's experts.
    fn comm(&self, comm: Comm) -> Result<Comm> {
        let experts = match (&self.routing, self.extras.experts) {
            (Routing::Route(route), _) => route.header.experts as usize,
            (_, Some(experts)) if comm.sized_in_bytes != 0 => experts,
            _ => return Ok(comm),
        };
        check_experts(experts, comm.ranks as usize).map(|()| comm.with_experts(experts))
    }

    /// The send phase. `route_memory` is bytes whose contents do not matter, and holds part of the route.
    ///
    /// It waits only for ranks that are two exchanges behind, and across nodes, with exact sizes, for those that it
    /// sends to. Two exchanges may be in flight at once.
    pub fn send(
        &self,
        group: &ExpertGroup,
        device: &Device,
        route_memory: TensorMut<'r>,
    ) -> Result<SentDispatch<'a, 'r>> {
        let route_bytes = self.route_bytes(group);
        group.0.send(device, |call| {
            let (step, operands) = self.check(call, &route_memory.0, route_bytes)?;
            let route = if let Routing::Route(route) = &self.routing { Some(route) } else { None };
            let exact = route.is_none() && has_exact_sizes(call, &step);
            let crossing = Crossing::Dispatch { route: route.and_then(|route| route.internode.as_ref()), exact };
            // SAFETY: both were checked against views that the result keeps borrowed.
            let pending = unsafe { call.send(step, operands, crossing) }?;
            Ok(SentDispatch { pending, route: route.cloned(), exact, inputs: PhantomData })
        })
    }

    fn check(&self, call: &Call<'_>, route_memory: &Tensor<'_>, route_bytes: usize) -> Result<(Step, Operands)> {
        let (device, group, extras) = (call.device, call.group, &self.extras);
        let dtypes = [compute_dtypes(device), if self.cast { &[] } else { &[DType::F8E4M3] }].concat();
        let x = Argument::new("x", &self.x, device, &dtypes)?;
        let weights = Argument::optional("topk_weights", &self.topk_weights, device, FLOATS)?;
        let scales = Argument::optional("scales", &self.scales, device, &[DType::F32])?;
        let mut operands = Operands::new(movable_rows("x", x, device)?);
        let (tokens, width, dtype) = (operands.rows.rows, operands.rows.cols, operands.rows.dtype);
        if let Routing::Route(route) = &self.routing {
            route.check_group(group.id)?;
        }
        let comm = self.comm(group.world)?;

        let (header, tables, most_tokens) = match &self.routing {
            Routing::Ids(ids) => {
                let ids = Argument::new("ids", ids, device, INDICES)?;
                let (top_k, carried) = self.check_slots(call, &comm, ids, &mut operands)?;
                let most_tokens = check_batch(call, tokens, top_k.max(carried), extras.capacity.is_some())?;
                let rounding = self.alignment.or(extras.rounding).unwrap_or(1);
                require!(
                    (1..=MAX_ALIGNMENT).contains(&rounding),
                    "`alignment` is {rounding}, but must be 1 to {MAX_ALIGNMENT}"
                );
                let memory = Argument::new("route_memory", route_memory, device, &[DType::U8])?
                    .apart_from([x, ids].into_iter().chain(weights).chain(scales))?
                    .scratch(route_bytes)?;
                let alignment = self.alignment.unwrap_or(0);
                let tables = Tables::for_sending(&mut Scratch::at(memory), &comm, tokens * top_k, alignment);
                let header = Header {
                    carried: carried as u32,
                    by_expert: (alignment != 0 && comm.sized_in_bytes == 0).into(),
                    layer: extras.layer,
                    ..Header::of(Kind::Dispatch, comm.experts, top_k, group.name as u32)
                };
                let header = extras.activation.map_or(header, |activation| header.with_activation(activation));
                (header, Tables { rounding: rounding as u32, ..tables }, most_tokens)
            }
            Routing::Route(route) => {
                require!(
                    self.alignment.is_none(),
                    "`by_expert` is given, but a route keeps its own layout; leave it out"
                );
                x.shaped(&[route.tokens(), width], "[tokens of the route, hidden]")?;
                (route.header_of(Kind::Redispatch), route.tables, route.most_tokens)
            }
        };
        let slots = [tokens, header.id_columns()];
        operands.weights = weights.map(|weights| weights.shaped(&slots, "[tokens, top_k]")?.dense()).transpose()?;
        if let Some(scales) = scales {
            require!(dtype == DType::F8E4M3, "`scales` is given, but `x` is {dtype}; only FP8 rows have scales");
            let [_, count] = scales.dims(["tokens", "scales"])?;
            require!((1..=width).contains(&count), "`scales` has {count} for each row, but must have 1 to {width}");
            operands.scales = Some(scales.shaped(&[tokens, count], "[tokens of `x`, scales]")?.matrix()?);
        }

        let (dtype, scales) = match (self.cast, extras.scale_format) {
            (true, ScaleFormat::Packed) => (DType::F8E4M3, width.div_ceil(4 * BLOCK)),
            (true, _) => (DType::F8E4M3, width.div_ceil(BLOCK)),
            (false, _) => (dtype, operands.scales.map_or(0, |scales| scales.cols)),
        };
        let header = Header {
            dtype: dtype_code(dtype),
            width: width as u32,
            scales: scales as u32,
            weighted: weights.is_some().into(),
            scale_format: extras.scale_format as u32,
            label: extras.label,
            tokens: tokens as u32,
            ..header
        };
        let slots = (header.top_k + header.carried) as usize;
        let layout = TokenLayout { row_bytes: width * dtype.bytes(), rows: 1, slots, scales }.layout(&comm)?;
        let step = Step::new(comm, tables, layout, header, most_tokens);
        let step = match &self.routing {
            Routing::Ids(_) => extras.capacity.map_or(Ok(step), |capacity| capacity.apply(step))?,
            Routing::Route(route) => Step { likely_tokens: route.likely_tokens, ..step },
        };
        Ok((extras.options.apply(device, step)?, operands))
    }

    /// Returns how many of a token's slots route it, and how many it only carries.
    fn check_slots(
        &self,
        call: &Call<'_>,
        comm: &Comm,
        ids: Argument<'_>,
        operands: &mut Operands,
    ) -> Result<(usize, usize)> {
        let ([_, columns], tokens) = (ids.dims(["tokens", "top_k"])?, operands.rows.rows);
        let ids = ids.shaped(&[tokens, columns], "[tokens of `x`, top_k]")?;
        if columns > 0 || self.extras.destinations.is_none() {
            let ids = operands.ids.insert(ids.dense()?);
            check_top_k(columns)?;
            // A GPU checks the ids as it sends them.
            if call.device.memory() == Memory::Host {
                // SAFETY: they were checked against a view that is borrowed for this call.
                unsafe { check_ids(ids, comm.experts as usize) }?;
            }
        }
        let Some((destinations, counts)) = &self.extras.destinations else { return Ok((columns, 0)) };
        require!(self.alignment.is_none(), "rows cannot be sorted by expert when their ids do not route them");
        let destinations = Argument::new("destinations", destinations, call.device, &[DType::U8])?;
        operands.destinations = Some(destinations.shaped(&[tokens, comm.ranks as usize], "[tokens, ranks]")?.dense()?);
        let counts = Argument::new("counts", counts, call.device, INDICES)?;
        operands.counts = Some(counts.shaped(&[comm.experts as usize], "[experts]")?.dense()?);
        Ok((destination_slots(comm), columns))
    }
}

/// A token that is routed by destinations has a slot for each destination rank, which names that rank's first expert.
fn destination_slots(comm: &Comm) -> usize {
    MAX_TOP_K.min(comm.ranks as usize)
}

/// Returns the bound on every rank's batch, as far as it is known.
fn check_batch(call: &Call<'_>, tokens: usize, top_k: usize, has_capacity: bool) -> Result<u32> {
    let (config, ranks) = (&call.group.config, call.group.world.ranks as usize);
    let (exact, max_tokens) = (config.sizes == Sizes::Exact, config.max_tokens);
    require!(
        exact || tokens <= max_tokens,
        "`x` has {tokens} tokens, but the group's `max_tokens` is {max_tokens}; raise it, or make the group with \
         `sizes` \"exact\", which sends larger batches in rounds"
    );
    require!(
        !exact || has_capacity || !call.captured,
        "`sizes` is \"exact\", but a CUDA graph cannot wait for the host; make the group with \"auto\" or \"worst\""
    );
    let (batch, most) = (if exact { tokens } else { max_tokens }, MAX_ROWS / ranks / top_k);
    require!(
        batch <= most,
        "a batch may have {batch} tokens, but at most {most} fit with {ranks} ranks and {top_k} slots a token"
    );
    Ok(if exact { u32::MAX } else { max_tokens as u32 })
}
