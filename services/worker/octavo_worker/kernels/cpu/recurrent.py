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

    def delta_net(self, qkvz: Tensor, ba: Tensor, batch: Batch, spec: DeltaSpec, state: StateCache) -> Tensor:
        assert batch.states
        tokens = len(qkvz)
        tasks = Tasks(rows_per_task=1, max_rows=len(batch.states.runs), scratch_floats=delta_net.scratch_floats(spec))
        shared: dict[str, Argument] = {
            "key_heads": spec.key_heads,
            "key_size": spec.key_size,
            "value_size": spec.value_size,
            "runs": batch.states.runs,
            "stops": batch.states.stops,
            "pages": batch.states.pages,
            "pool": state.pool,
            "num_slabs": len(state.pool),
            "row_lines": state.pool.shape[2] // LANES,
        }
        qkv = self._recorder.compute(
            delta_net.convolve,
            tokens,
            spec.convolution.shape[1],
            tasks._replace(parts=spec.convolved_heads),
            qkvz=qkvz,
            weights=spec.convolution,
            taps=len(spec.convolution),
            first_line=state.first_line,
            **shared,
        )
        return self._recorder.compute(
            delta_net.recur,
            tokens,
            spec.value_heads * spec.value_size,
            tasks._replace(parts=spec.value_heads),
            qkv=qkv,
            gates=qkvz[:, qkv.shape[1] :],
            ba=ba,
            decay_terms=spec.decay_terms,
            norm_scale=spec.norm_scale,
            epsilon=float(spec.epsilon),
            sigmoid_gate=spec.sigmoid_gate,
            value_heads=spec.value_heads,
            first_line=state.first_line + delta_net.convolution_lines(spec),
            **shared,
        )
