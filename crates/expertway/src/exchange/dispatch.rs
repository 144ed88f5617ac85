//! Sending tokens to the ranks that hold their experts.

use super::{
    config::{Sizes, check_experts},
    deep_ep::{Room, Watch},
    group::{ExpertGroup, call::Turn},
    layout::{Header, Kind, Load, Operands, ScaleFormat, Step, Tables, Team, movable_rows},
    receive::{SentDispatch, has_exact_sizes},
    route::ExchangeRoute,
};
use crate::{
    base::{
        activation::Activation,
        error::{Result, require},
        scratch::Scratch,
        tensor::{Memory, Tensor, TensorMut},
    },
    numeric::{
        dtype::{DType, dtype_code},
        fp8::BLOCK,
    },
    runtime::{
        argument::{Argument, FLOATS, INDICES, MAX_ROWS, MAX_TOP_K, check_ids, check_top_k, compute_dtypes},
        device::Device,
    },
};

/// Far more than any matrix product asks for.
const MAX_ALIGNMENT: usize = 1 << 16;

/// Sends each token to the ranks that hold its experts.
///
/// By default a token arrives once on each such rank, in the order of source ranks and then of their tokens. A slot is
/// skipped if its id is negative or equals the number of experts. A larger id is an error.
#[derive(Clone, Debug)]
pub struct Dispatch<'a, 'r> {
    x: Tensor<'a>,
    way: Way<'a, 'r>,
    topk_weights: Option<Tensor<'a>>,
    scales: Option<Tensor<'a>>,
    cast: bool,
    alignment: Option<usize>,
    extras: DispatchExtras<'a>,
}

/// More options of a [`Dispatch`]. One along a route has only `watch`, `label` and `scale_format`.
#[derive(Clone, Copy, Debug, Default)]
pub struct DispatchExtras<'a> {
    /// The experts of all ranks, in a group that is sized in bytes.
    pub experts: Option<usize>,
    /// Without it, the host waits for exact sizes.
    pub room: Option<Room>,
    /// What counts are rounded up to in `ReceivedExtras::expert_ends`, where each token has one row.
    pub rounding: Option<usize>,
    /// Bytes, `[T, ranks]`, which say where each token goes, and integers, `[experts]`, which stand for the counts of
    /// this rank's slots. The ids, which may then have no columns, are only carried along.
    pub destinations: Option<(Tensor<'a>, Tensor<'a>)>,
    /// Must be the same on every rank.
    pub label: u32,
    /// Of the layer that takes the rows, or 0. Ranks that give one must give the same.
    pub layer: u32,
    /// Likewise.
    pub activation: Option<Activation>,
    /// For a cast.
    pub scale_format: ScaleFormat,
    /// See there.
    pub watch: Watch<'a>,
}

#[derive(Clone, Debug)]
#[allow(clippy::large_enum_variant, reason = "there is one for each call")]
enum Way<'a, 'r> {
    Ids(Tensor<'a>),
    Route(ExchangeRoute<'r>),
}

impl<'a, 'r> Dispatch<'a, 'r> {
    /// `x` is `[T, H]`, in a type that the device multiplies or in FP8. `ids`, `[T, k]`, counts the experts of all ranks.
    pub fn new(x: Tensor<'a>, ids: Tensor<'a>) -> Self {
        Self::on(x, Way::Ids(ids))
    }

    /// Sends `x` into the same rows as the dispatch that made `route`. The host does not wait.
    pub fn along(x: Tensor<'a>, route: &ExchangeRoute<'r>) -> Self {
        Self::on(x, Way::Route(route.clone()))
    }

    fn on(x: Tensor<'a>, way: Way<'a, 'r>) -> Self {
        Self { x, way, topk_weights: None, scales: None, cast: false, alignment: None, extras: Default::default() }
    }

    /// Carries a weight for each slot, `[T, k]`. They arrive as `f32`.
    #[must_use]
    pub fn topk_weights(self, topk_weights: impl Into<Option<Tensor<'a>>>) -> Self {
        Self { topk_weights: topk_weights.into(), ..self }
    }

    /// Carries the scales of an FP8 `x`: `f32`, `[T, any number]`.
    #[must_use]
    pub fn scales(self, scales: impl Into<Option<Tensor<'a>>>) -> Self {
        Self { scales: scales.into(), ..self }
    }

    /// Casts `x` to FP8 on the way, with a scale for each 128 elements of a row.
    #[must_use]
    pub fn cast(self, cast: bool) -> Self {
        Self { cast, ..self }
    }

    /// Gives each slot a row of its own, sorted by expert. Each expert's rows are padded with zeros to a multiple of
    /// `alignment`.
    #[must_use]
    pub fn by_expert(self, alignment: usize) -> Self {
        Self { alignment: Some(alignment), ..self }
    }

    #[doc(hidden)]
    #[must_use]
    pub fn extras(self, extras: DispatchExtras<'a>) -> Self {
        Self { extras, ..self }
    }

    /// The size of the memory that [`send`](Self::send) needs.
    pub fn route_bytes(&self, group: &ExpertGroup) -> usize {
        let Way::Ids(ids) = &self.way else { return 0 };
        let team = self.team(group.0.world).unwrap_or(group.0.world);
        let slots = match self.extras.destinations {
            Some(_) => ids.shape().first().map_or(0, |tokens| tokens.saturating_mul(destination_slots(&team))),
            None => ids.shape().iter().fold(1, |slots: usize, &size| slots.saturating_mul(size)),
        };
        Scratch::measure(|scratch| Tables::for_sending(scratch, &team, slots.min(MAX_ROWS), 0))
    }

    /// The group's ranks with this call's experts.
    fn team(&self, team: Team) -> Result<Team> {
        let experts = match (&self.way, self.extras.experts) {
            (Way::Route(route), _) => route.experts,
            (_, Some(experts)) if team.any_shape != 0 => experts,
            _ => return Ok(team),
        };
        check_experts(experts, team.ranks as usize).map(|()| team.with_experts(experts))
    }

    /// The first half of the exchange. `route_memory` is bytes whose contents do not matter, and holds part of the route.
    ///
    /// It waits only for ranks that are two exchanges behind, and across nodes, with exact sizes, for those that it sends
    /// to. Two exchanges may be in flight at once.
    pub fn send(
        &self,
        group: &ExpertGroup,
        device: &Device,
        route_memory: TensorMut<'r>,
    ) -> Result<SentDispatch<'a, 'r>> {
        let route_bytes = self.route_bytes(group);
        group.0.send(device, |turn| {
            let (step, operands) = self.check(turn, &route_memory.0, route_bytes)?;
            let (step, route) = (turn.enrol(step)?, if let Way::Route(route) = &self.way { Some(route) } else { None });
            let exact = route.is_none() && has_exact_sizes(turn, &step);
            let far = route.and_then(|route| route.far.as_ref());
            // SAFETY: both were checked against views that the result keeps borrowed.
            let flight = unsafe { turn.send_dispatch(step, operands, far, exact) }?;
            Ok(SentDispatch::new(flight, route.cloned(), exact))
        })
    }

    fn check(&self, turn: &Turn<'_>, route_memory: &Tensor<'_>, route_bytes: usize) -> Result<(Step, Operands)> {
        let (device, group, extras) = (turn.device, turn.group, &self.extras);
        let dtypes = [compute_dtypes(device), if self.cast { &[] } else { &[DType::F8E4M3] }].concat();
        let x = Argument::new("x", &self.x, device, &dtypes)?;
        let weights = Argument::optional("topk_weights", &self.topk_weights, device, FLOATS)?;
        let scales = Argument::optional("scales", &self.scales, device, &[DType::F32])?;
        let mut operands = Operands::new(movable_rows("x", x, device)?);
        let (tokens, width, dtype) = (operands.rows.rows, operands.rows.cols, operands.rows.dtype);
        if let Way::Route(route) = &self.way {
            route.check_group(group.id)?;
        }
        let team = self.team(group.world)?;

        let (header, tables, most_tokens) = match &self.way {
            Way::Ids(ids) => {
                let ids = Argument::new("ids", ids, device, INDICES)?;
                let (top_k, carried) = self.check_slots(turn, &team, ids, &mut operands)?;
                let most_tokens = check_batch(turn, tokens, top_k.max(carried), extras.room.is_some())?;
                let rounding = self.alignment.or(extras.rounding).unwrap_or(1);
                require!(
                    (1..=MAX_ALIGNMENT).contains(&rounding),
                    "`alignment` is {rounding}, but must be 1 to {MAX_ALIGNMENT}"
                );
                let memory = Argument::new("route_memory", route_memory, device, &[DType::U8])?
                    .apart_from([x, ids].into_iter().chain(weights).chain(scales))?
                    .scratch(route_bytes)?;
                let alignment = self.alignment.unwrap_or(0);
                let tables = Tables::for_sending(&mut Scratch::at(memory), &team, tokens * top_k, alignment);
                let header = Header {
                    carried: carried as u32,
                    by_expert: (alignment != 0 && team.any_shape == 0).into(),
                    layer: extras.layer,
                    ..Header::of(Kind::Dispatch, &team, top_k, group.name as u32)
                };
                let header = extras.activation.map_or(header, |activation| header.with_activation(activation));
                (header, Tables { rounding: rounding as u32, ..tables }, most_tokens)
            }
            Way::Route(route) => {
                require!(
                    self.alignment.is_none(),
                    "`by_expert` is given, but a route keeps its own layout; leave it out"
                );
                x.shaped(&[route.tokens, width], "[tokens of the route, hidden]")?;
                (Header::of(Kind::Redispatch, &team, route.top_k, route.maker), route.tables, route.most_tokens as u32)
            }
        };
        let slots = [tokens, header.shown_slots()];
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
        let parts = Load { row_bytes: width * dtype.bytes(), rows: 1, slots, scales }.parts(&team)?;
        let step = Step::new(team, tables, parts, header, most_tokens);
        let step = match &self.way {
            Way::Ids(_) => extras.room.map_or(Ok(step), |room| room.apply(step))?,
            Way::Route(route) => Step { likely_tokens: route.likely_tokens, ..step },
        };
        Ok((extras.watch.apply(device, step)?, operands))
    }

    /// Returns how many of a token's slots route it, and how many it only carries.
    fn check_slots(
        &self,
        turn: &Turn<'_>,
        team: &Team,
        ids: Argument<'_>,
        operands: &mut Operands,
    ) -> Result<(usize, usize)> {
        let ([_, columns], tokens) = (ids.dims(["tokens", "top_k"])?, operands.rows.rows);
        let ids = ids.shaped(&[tokens, columns], "[tokens of `x`, top_k]")?;
        if columns > 0 || self.extras.destinations.is_none() {
            let ids = operands.ids.insert(ids.dense()?);
            check_top_k(columns)?;
            // A GPU finds such ids as it sends them.
            if turn.device.memory() == Memory::Host {
                // SAFETY: they were checked against a view that is borrowed for this call.
                unsafe { check_ids(ids, team.experts as usize) }?;
            }
        }
        let Some((destinations, counts)) = &self.extras.destinations else { return Ok((columns, 0)) };
        require!(self.alignment.is_none(), "rows cannot be sorted by expert when their ids do not route them");
        let destinations = Argument::new("destinations", destinations, turn.device, &[DType::U8])?;
        operands.destinations = Some(destinations.shaped(&[tokens, team.ranks as usize], "[tokens, ranks]")?.dense()?);
        let counts = Argument::new("counts", counts, turn.device, INDICES)?;
        operands.counts = Some(counts.shaped(&[team.experts as usize], "[experts]")?.dense()?);
        Ok((destination_slots(team), columns))
    }
}

/// A token that is routed by its destinations has a slot for each, which names that rank's first expert.
fn destination_slots(team: &Team) -> usize {
    MAX_TOP_K.min(team.ranks as usize)
}

/// Returns the bound on every rank's batch, as far as it is known.
fn check_batch(turn: &Turn<'_>, tokens: usize, top_k: usize, has_room: bool) -> Result<u32> {
    let (config, ranks) = (&turn.group.config, turn.group.world.ranks as usize);
    let (exact, max_tokens) = (config.sizes == Sizes::Exact, config.max_tokens);
    require!(
        exact || tokens <= max_tokens,
        "`x` has {tokens} tokens, but the group's `max_tokens` is {max_tokens}; raise it, or make the group with \
         `sizes` \"exact\", which sends larger batches in rounds"
    );
    require!(
        !exact || has_room || !turn.captured,
        "`sizes` is \"exact\", but a CUDA graph cannot wait for the host; make the group with \"auto\" or \"worst\""
    );
    let (batch, most) = (if exact { tokens } else { max_tokens }, MAX_ROWS / ranks / top_k);
    require!(
        batch <= most,
        "a batch may have {batch} tokens, but at most {most} fit with {ranks} ranks and {top_k} slots a token"
    );
    Ok(if exact { u32::MAX } else { max_tokens as u32 })
}
