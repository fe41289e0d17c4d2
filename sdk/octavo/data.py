"""A stage of Ray Data that generates text for each row. Ray schedules the batches, and repeats a dead actor's."""

import dataclasses
from typing import TYPE_CHECKING, Any

from octavo._engine_args import EngineArgs
from octavo._local import settings_from
from octavo_api.requests.sampling_params import SamplingParams

if TYPE_CHECKING:
    from ray.data import Dataset

__all__ = ["generate"]

_BLOCKS_AT_ONCE = 2  # for each actor, so that one block's last long rows do not leave the device idle


def generate(
    dataset: "Dataset",
    engine_args: EngineArgs,
    sampling_params: SamplingParams | None = None,
    *,
    concurrency: int | tuple[int, int] = 1,
    batch_size: int | None = None,
    num_gpus: float = 0,
    num_cpus: float = 1,
    **ray_remote_args: Any,
) -> "Dataset":
    """The rows with their generated text. Each has `prompt`, `prompt_token_ids` or `messages`.

    `concurrency` is the number of actors, or the least and the most. Each has a model, `num_gpus` and `num_cpus`.
    """
    # Ray and Arrow are an optional extra, which whoever has a dataset has installed.
    from ray.data import ActorPoolStrategy

    from octavo._row_actor import RowActor, check_fits_a_row

    # The bits of a row must not depend on the node that Ray chooses, so neither may the device or its arithmetic.
    if engine_args.device in (None, "auto"):
        engine_args = dataclasses.replace(engine_args, device="cuda" if num_gpus else "cpu")
    if engine_args.device == "cpu":
        threads = engine_args.cpu_threads or max(int(num_cpus) // (engine_args.tensor_parallel_size or 1), 1)
        engine_args = dataclasses.replace(
            engine_args, cpu_threads=threads, cpu_bfloat16=engine_args.cpu_bfloat16 or False
        )
    settings = settings_from(
        engine_args.model, vars(engine_args)
    )  # so that a mistake is raised here, and not on a node
    if sampling_params:
        check_fits_a_row(sampling_params)
    least, most = (concurrency, concurrency) if isinstance(concurrency, int) else concurrency
    return dataset.map_batches(
        RowActor,
        fn_constructor_args=(engine_args, sampling_params),
        compute=ActorPoolStrategy(min_size=least, max_size=most, max_concurrent_calls_per_actor=_BLOCKS_AT_ONCE),
        batch_format="pyarrow",
        batch_size=batch_size or settings.max_num_seqs,
        udf_modifying_row_count=False,  # so that a later `limit` spares the model the other rows
        num_gpus=num_gpus,
        num_cpus=num_cpus,
        **ray_remote_args,
    )
