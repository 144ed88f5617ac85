//! Sending tokens to the ranks that hold their experts.

use super::{
    ExchangeRoute, ExpertGroup, SentDispatch, Sizes,
    layout::{Header, Kind, Load, Step},
    operands::{Operands, movable_rows},
    route::Tables,
    turn::Turn,
};
use crate::{
    cuda::{Scratch, params::dtype_code},
    device::Device,
    error::{Result, require},
    format::fp8::BLOCK,
    operand::{Argument, FLOATS, INDICES, MAX_ROWS, check_top_k, compute_dtypes},
    tensor::{DType, Tensor, TensorMut},
};

/// Far more than any matrix product asks for.
const MAX_ALIGNMENT: usize = 1 << 16;

/// Sends each token to the ranks that hold its experts.
///
/// By default a token arrives once on each such rank, in the order of source ranks and then of their tokens. A slot is
/// used when its id is at least 0 and below the number of experts.
#[derive(Clone, Copy, Debug)]
pub struct Dispatch<'a, 'r> {
    x: Tensor<'a>,
    way: Way<'a, 'r>,
    topk_weights: Option<Tensor<'a>>,
    scales: Option<Tensor<'a>>,
    cast: bool,
    alignment: Option<usize>,
}

#[derive(Clone, Copy, Debug)]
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
        Self::on(x, Way::Route(*route))
    }

    fn on(x: Tensor<'a>, way: Way<'a, 'r>) -> Self {
        Self { x, way, topk_weights: None, scales: None, cast: false, alignment: None }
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

    /// The size of the memory that [`send`](Self::send) needs.
    pub fn route_bytes(&self, group: &ExpertGroup) -> usize {
        let Way::Ids(ids) = &self.way else { return 0 };
        let slots = ids.shape().iter().fold(1, |slots: usize, &size| slots.saturating_mul(size)).min(MAX_ROWS);
        Scratch::measure(|scratch| Tables::for_sending(scratch, &group.0.team, slots, 0))
    }

    /// The first half of the exchange. `route_memory` is bytes whose contents do not matter, and holds part of the route.
    ///
    /// It waits only for ranks that are two exchanges behind. Two exchanges may be in flight at once.
    pub fn send(
        &self,
        group: &ExpertGroup,
        device: &Device,
        route_memory: TensorMut<'r>,
    ) -> Result<SentDispatch<'a, 'r>> {
        let route_bytes = self.route_bytes(group);
        group.0.send(device, |turn| {
            let (step, operands) = self.check(turn, &route_memory.0, route_bytes)?;
            // SAFETY: both were checked against views that the result keeps borrowed.
            let flight = unsafe { turn.take_off(step, operands) }?;
            Ok(SentDispatch::new(flight, if let Way::Route(route) = self.way { Some(route) } else { None }))
        })
    }

    fn check(&self, turn: &Turn<'_>, route_memory: &Tensor<'_>, route_bytes: usize) -> Result<(Step, Operands)> {
        let (device, group, team) = (turn.device, turn.group, turn.group.team);
        let dtypes = [compute_dtypes(device), if self.cast { &[] } else { &[DType::F8E4M3] }].concat();
        let x = Argument::new("x", &self.x, device, &dtypes)?;
        let weights = Argument::optional("topk_weights", &self.topk_weights, device, FLOATS)?;
        let scales = Argument::optional("scales", &self.scales, device, &[DType::F32])?;
        let mut operands = Operands::new(movable_rows("x", x, device)?);
        let (tokens, width, dtype) = (operands.rows.rows, operands.rows.cols, operands.rows.dtype);

        let (kind, top_k, tables, most_tokens) = match &self.way {
            Way::Ids(ids) => {
                let ids = Argument::new("ids", ids, device, INDICES)?;
                let [_, top_k] = ids.dims(["tokens", "top_k"])?;
                operands.ids = Some(ids.shaped(&[tokens, top_k], "[tokens of `x`, top_k]")?.dense()?);
                let most_tokens = check_batch(turn, tokens, top_k)?;
                let alignment = self.alignment.unwrap_or(0);
                require!(
                    self.alignment.is_none() || (1..=MAX_ALIGNMENT).contains(&alignment),
                    "`alignment` is {alignment}, but must be 1 to {MAX_ALIGNMENT}"
                );
                let memory = Argument::new("route_memory", route_memory, device, &[DType::U8])?
                    .apart_from([x, ids].into_iter().chain(weights).chain(scales))?
                    .scratch(route_bytes)?;
                let tables = Tables::for_sending(&mut Scratch::at(memory), &team, tokens * top_k, alignment);
                (Kind::Dispatch, top_k, tables, most_tokens)
            }
            Way::Route(route) => {
                route.check_group(group.id)?;
                require!(
                    self.alignment.is_none(),
                    "`by_expert` is given, but a route keeps its own layout; leave it out"
                );
                x.shaped(&[route.tokens, width], "[tokens of the route, hidden]")?;
                (Kind::Redispatch, route.top_k, route.tables, route.most_tokens as u32)
            }
        };
        operands.weights =
            weights.map(|weights| weights.shaped(&[tokens, top_k], "[tokens, top_k]")?.dense()).transpose()?;
        if let Some(scales) = scales {
            require!(dtype == DType::F8E4M3, "`scales` is given, but `x` is {dtype}; only FP8 rows have scales");
            let [_, count] = scales.dims(["tokens", "scales"])?;
            require!((1..=width).contains(&count), "`scales` has {count} for each row, but must have 1 to {width}");
            operands.scales = Some(scales.shaped(&[tokens, count], "[tokens of `x`, scales]")?.matrix()?);
        }

        let (dtype, scales) = match self.cast {
            true => (DType::F8E4M3, width.div_ceil(BLOCK)),
            false => (dtype, operands.scales.map_or(0, |scales| scales.cols)),
        };
        let header = Header {
            kind: kind as u32,
            dtype: dtype_code(dtype),
            width: width as u32,
            scales: scales as u32,
            top_k: top_k as u32,
            weighted: weights.is_some().into(),
            tokens: tokens as u32,
            ..Header::default()
        };
        let parts = Load { row_bytes: width * dtype.bytes(), rows: 1, slots: top_k, scales }.parts(&team)?;
        Ok((Step { team, tables, parts, header, most_tokens, ticket: 0 }, operands))
    }
}

/// Returns the bound on every rank's batch, as far as it is known.
fn check_batch(turn: &Turn<'_>, tokens: usize, top_k: usize) -> Result<u32> {
    let (config, ranks) = (&turn.group.config, turn.group.team.ranks as usize);
    let (exact, max_tokens) = (config.sizes == Sizes::Exact, config.max_tokens);
    require!(
        exact || tokens <= max_tokens,
        "`x` has {tokens} tokens, but the group's `max_tokens` is {max_tokens}; raise it, or make the group with \
         `sizes` \"exact\", which sends larger batches in rounds"
    );
    require!(
        !(exact && turn.captured),
        "`sizes` is \"exact\", but a CUDA graph cannot wait for the host; make the group with \"auto\" or \"worst\""
    );
    check_top_k(top_k)?;
    let (batch, most) = (if exact { tokens } else { max_tokens }, MAX_ROWS / ranks / top_k);
    require!(
        batch <= most,
        "a batch may have {batch} tokens, but at most {most} fit with {ranks} ranks and {top_k} slots a token"
    );
    Ok(if exact { u32::MAX } else { max_tokens as u32 })
}
