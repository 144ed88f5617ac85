//! A layer whose experts are spread over a group: dispatch, this rank's experts, combine.

use super::Experts;
use super::cuda::{Launches, plans};
use super::desc::Layer;
use super::overlap::Overlap;
use crate::base::{Matrix, Result, Scratch, Tensor, TensorMut, require, setters};
use crate::exchange::{Combine, Dispatch, DispatchExtras, ExpertGroup, Extent, Received, admit, poison, refuse};
use crate::gemm::cuda::{Gemm, Operands, RowOrder, fp8_rows};
use crate::numeric::{BLOCK, DType};
use crate::quant::formats::fp8::FP8_STEP;
use crate::runtime::{Argument, Backend, Device, Target};

type Allocate<'f, 's> = &'f mut dyn FnMut(usize) -> Result<TensorMut<'s>>;

/// A call's second piece of memory.
struct Parts {
    /// On the tokens that arrive.
    layer: Layer,
    /// A GPU keeps none, since it sends the experts' rows, or their sums, as it makes them.
    results: Matrix,
    /// The rest of the route.
    route: Matrix,
    /// Set if the exchanges run beside the GEMMs.
    progress: Option<u64>,
    /// Whether they do, and no kernel reads all rows before the first GEMM.
    defers_rows: bool,
    scratch: usize,
}

/// `exchange` is `device`, with the SMs that the exchanges may use.
fn lay_out(
    own: &Layer,
    group: &ExpertGroup,
    [device, exchange]: [&Device; 2],
    extent: Extent,
    scratch: &mut Scratch,
) -> Parts {
    let (rows, hidden) = (extent.rows, own.x.cols);
    let (x, x_scales) = match casts_in_dispatch(own, device) {
        true => {
            let (data, scales) = fp8_rows(scratch, RowOrder::Natural, rows, hidden, true);
            (data, Some(scales))
        }
        false => (scratch.matrix(own.x.dtype, rows, hidden), None),
    };
    let results = scratch.matrix(own.x.dtype, if device.backend() == Backend::Cpu { rows } else { 0 }, hidden);
    let [ids, topk_weights] = [DType::I32, DType::F32].map(|dtype| scratch.matrix(dtype, rows, own.ids.cols));
    let (most_rows, likely_rows) = (extent.most_slots, extent.likely_slots);
    let layer = Layer { x, x_scales, ids, topk_weights, most_rows, likely_rows, allows_small_m: false, ..*own };
    let row_bytes = hidden * own.x.dtype.bytes();
    let (overlap, is_large) = (Overlap { group, exchange }, extent.allows_overlap(group, ids.cols, row_bytes));
    let beside = device.gpu().filter(|_| is_large && layer.mlp.experts() > 0 && rows > 0).and_then(|cuda| {
        let gemms = Launches::planned(cuda, &layer).gemms;
        (overlap.pushers(cuda, &gemms.down) > 0).then(|| (Overlap::progress_bytes(cuda), gemms.cast.is_none()))
    });
    let (progress, defers_rows) = (beside.map(|(bytes, _)| scratch.take(bytes)), matches!(beside, Some((_, true))));
    let is_direct = device.capabilities().scatters && extent.allows_direct(group, ids.cols, row_bytes);
    let layer = Layer { scatters: is_direct && progress.is_none(), ..layer };
    let route = scratch.matrix(DType::U8, 1, extent.route_bytes);
    let scratch = scratch.take(layer.plan(device).scratch_bytes()) as usize;
    Parts { layer, results, route, progress, defers_rows, scratch }
}

/// Rows that the GEMM needs as FP8 travel as FP8, if that keeps them aligned.
fn casts_in_dispatch(layer: &Layer, device: &Device) -> bool {
    Operands::of(&layer.mlp.gate_up.weights, layer.mlp.dtype, device.capabilities()).row_order().is_some()
        && layer.x.cols.is_multiple_of(FP8_STEP)
}

impl Experts<'_> {
    setters! {
        /// Tells this layer from the others that use the same group, so that ranks which run different ones get an
        /// error. 0, the default, agrees with any number.
        pub fn layer_number(number: u32);
        /// Keeps the dispatch and the combine, but not the GEMMs, to at most this many multiprocessors.
        pub fn exchange_sms(exchange_sms: impl Into<Option<usize>>);
    }

    /// What [`run_across`](Self::run_across) asks for in its two requests, in a group with worst-case sizes.
    pub fn scratch_bytes_across(&self, group: &ExpertGroup, device: &Device) -> Result<[usize; 2]> {
        let (own, _) = self.check(device)?;
        let (extent, exchange) = (Extent::worst_by_token(group, own.ids.cols), &self.for_exchange(device)?);
        Ok([
            Dispatch::new(self.x, self.ids).route_bytes(group),
            Scratch::measure(|scratch| lay_out(&own, group, [device, exchange], extent, scratch)),
        ])
    }

    /// As [`run`](Self::run), across `group`: ids count the experts of all ranks, and the weights are this rank's.
    ///
    /// Sizes depend on what arrives, so `allocate` is asked for scratch memory, by its bytes. It is called twice.
    pub fn run_across<'s>(
        &self,
        group: &ExpertGroup,
        device: &Device,
        out: TensorMut<'_>,
        mut allocate: impl FnMut(usize) -> Result<TensorMut<'s>>,
    ) -> Result<()> {
        self.exchange_and_run(group, device, &out.0, &mut allocate).inspect_err(|error| {
            refuse(group, &error.to_string());
            poison(device, &out.0, error);
        })
    }

    fn for_exchange(&self, device: &Device) -> Result<Device> {
        self.exchange_sms.map_or_else(|| Ok(device.clone()), |sms| device.clone().limit_sms(sms))
    }

    fn exchange_and_run(
        &self,
        group: &ExpertGroup,
        device: &Device,
        out: &Tensor<'_>,
        allocate: Allocate<'_, '_>,
    ) -> Result<()> {
        let _caller = admit(group)?;
        let (own, inputs) = self.check(device)?;
        self.refuse_serving_options("expert parallelism")?;
        let (held, local) = (own.mlp.experts(), group.local_experts());
        require!(
            held == local.len(),
            "`gate_up` and `down` hold {held} experts, but must hold this rank's {}, which are {local:?}",
            local.len()
        );
        self.check_out(device, out, inputs)?;

        let exchange = &self.for_exchange(device)?;
        let dispatch = Dispatch::new(self.x, self.ids)
            .topk_weights(self.topk_weights)
            .cast(casts_in_dispatch(&own, device))
            .extras(DispatchExtras { layer: self.number, activation: Some(self.mlp.activation), ..Default::default() });
        let arrival = dispatch.send(group, exchange, allocate(dispatch.route_bytes(group))?)?.arrive(exchange)?;
        let extent = arrival.extent;
        let bytes = Scratch::measure(|scratch| lay_out(&own, group, [device, exchange], extent, scratch));
        let memory = allocate(bytes)?;
        let start = Argument::new("scratch", &memory.0, device, &[DType::U8])?.scratch(bytes)?;
        let Parts { layer, results, route: route_memory, progress, defers_rows, scratch } =
            lay_out(&own, group, [device, exchange], extent, &mut Scratch::at(start));

        // SAFETY: each matrix is a separate part of `memory`.
        let view = |part: Matrix| unsafe {
            TensorMut::from_raw(device.memory(), part.address, part.dtype, &[part.rows, part.cols], None)
        };
        let received = Received::new(view(layer.x)?).ids(view(layer.ids)?).topk_weights(view(layer.topk_weights)?);
        let cols = layer.x.cols.div_ceil(BLOCK);
        let scales =
            layer.x_scales.map(|scales| view(Matrix { address: scales.address, dtype: DType::F32, cols, ..layer.x }));
        let received = received.scales(scales.transpose()?).leaving_spare();
        let (out, route_memory) = (TensorMut(*out), view(route_memory)?);
        // SAFETY: the weights were checked against views, and all else lies in `memory`.
        unsafe {
            let (route, late_rows) = match defers_rows {
                true => arrival.receive_ahead((group, exchange), received, route_memory)?,
                false => (arrival.receive(exchange, received, route_memory)?, None),
            };
            let Target::Cuda(gpu) = &device.0 else {
                layer.plan(device).run(&results, scratch)?;
                return Combine::new(view(results)?.0, &route).run(group, device, out);
            };
            let launches = Launches::start(gpu, &layer, plans(gpu, &layer), scratch)?;
            let rows = view(if layer.scatters { results } else { launches.gemms.down.out })?.0;
            let combine = Combine::new(rows, &route).of_slots(launches.row_of_slot, Some(layer.topk_weights));
            if let Some(progress) = progress {
                let (overlap, token_of_row) = (Overlap { group, exchange }, launches.token_of_row());
                // The down GEMM does not follow this one tile by tile, so its finished tiles need no count.
                let gate_up = Gemm { overlap: Default::default(), ..launches.gemms.gate_up };
                match late_rows {
                    Some(rows) => overlap.pull(gpu, gate_up, rows, (token_of_row, launches.row_of_slot)),
                    None => gate_up.launch(gpu),
                }?;
                overlap.push(gpu, launches.gemms.down, (&combine, out), [token_of_row, progress])
            } else if layer.scatters {
                combine.run_directly(
                    group,
                    exchange,
                    out,
                    launches.gemms.down.desc.epilogue.store.row_addresses(),
                    || launches.multiply(gpu),
                )
            } else {
                launches.multiply(gpu).and_then(|()| combine.run(group, exchange, out))
            }
        }
    }
}
