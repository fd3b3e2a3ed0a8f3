"""How a kernel of any device says that a call is not for it."""


class Unsupported(Exception):
    """No kernel covers this call here. Nothing is broken: the library path can take it."""


class Unwritten(Unsupported):
    """This kind of call has no kernel by design, so the library takes it even if one is forced."""


class Unavailable(Unsupported):
    """This device can have no kernel at all, which its user is told once."""


class TooLarge(Exception):
    """One configuration of a kernel needs more of the chip than there is. Another may fit."""
