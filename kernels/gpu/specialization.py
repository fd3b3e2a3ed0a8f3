"""The base of what kernels are specialised on."""

from __future__ import annotations


class BaseSpecialization(dict[str, object]):
    """Subclasses are frozen dataclasses, passed to a kernel as one `tl.constexpr`.

    While a profiler or a server has a compile hook installed, Triton writes each constant as JSON,
    and the build fails if it cannot. So each is also a dictionary of its fields.
    """

    def __post_init__(self) -> None:
        self.update(vars(self))
