"""Arithmetic for launches. Triton's own `cdiv` and `next_power_of_2` took a tenth of the host's time for a step."""


def cdiv(size: int, step: int) -> int:
    return -(-size // step)


def next_power_of_2(size: int) -> int:
    return 1 << max(size - 1, 0).bit_length()
