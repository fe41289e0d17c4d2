"""`RecurrentKernels` on a CPU."""

from torch import Tensor

from octavo_worker.kernels.cpu import delta_net
from octavo_worker.kernels.cpu.program import Argument, Tasks
from octavo_worker.kernels.cpu.recorder import Recorder
from octavo_worker.kernels.cpu.simd import LANES
from octavo_worker.kernels.interface import Batch
from octavo_worker.kernels.recurrence import DeltaSpec, StateCache


class CpuRecurrent:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder

    def state_lines(self, spec: DeltaSpec) -> int:
        return delta_net.state_lines(spec)

    def delta_net(
        self, qkv: Tensor, gates: Tensor, ba: Tensor, batch: Batch, spec: DeltaSpec, state: StateCache, log: Tensor
    ) -> Tensor:
        assert batch.states
        tokens = len(qkv)
        tasks = Tasks(rows_per_task=1, max_rows=len(batch.states.runs), scratch_floats=delta_net.scratch_floats(spec))
        shared: dict[str, Argument] = {
            "is_mamba": spec.is_mamba,
            "key_heads": spec.key_heads,
            "key_size": spec.key_size,
            "value_size": spec.value_size,
            "runs": batch.states.runs,
            "stops": batch.states.stops,
            "positions": batch.positions,
            "slots": batch.states.slots,
            "slot_positions": batch.states.slot_positions,
            "log": log,
            "qkv_width": spec.convolution.shape[1],
            "ba": ba,
            "pages": batch.states.pages,
            "pool": state.pool,
            "num_slabs": len(state.pool),
            "row_lines": state.pool.shape[2] // LANES,
        }
        convolved = self._recorder.compute(
            delta_net.convolve,
            tokens,
            spec.convolution.shape[1],
            tasks._replace(parts=spec.convolved_heads),
            qkv=qkv,
            weights=spec.convolution,
            bias=spec.convolution_bias,
            ba_width=spec.ba_width,
            taps=len(spec.convolution),
            first_line=state.first_line,
            **shared,
        )
        out = self._recorder.compute(
            delta_net.recur,
            tokens,
            gates.shape[1],
            tasks._replace(parts=spec.value_heads),
            qkv=convolved,
            rates=spec.decay_terms[0],
            biases=spec.decay_terms[1],
            num_decays=spec.decays,
            least_dt=float(spec.dt_limits[0]),
            most_dt=float(spec.dt_limits[1]),
            log_decay_bound=float(spec.log_decay_bound),
            skips=spec.skips,
            value_heads=spec.value_heads,
            first_line=state.first_line + delta_net.convolution_lines(spec),
            **shared,
        )
        self._recorder.call(
            delta_net.gated_norm,
            tokens,
            Tasks(rows_per_task=8, parts=gates.shape[1] // spec.norm_size),
            x=out,
            gates=gates,
            scale=spec.norm_scale,
            epsilon=float(spec.epsilon),
            size=spec.norm_size,
            sigmoid_gate=spec.sigmoid_gate,
            gates_first=spec.is_mamba,
        )
        return out
