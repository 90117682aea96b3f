"""Which GPUs code is generated for."""

import attrs


@attrs.frozen
class CudaTarget:
    """PTX for this compute capability runs on every later one too, since the driver compiles it when it is loaded."""

    capability: tuple[int, int] = (7, 5)

    @property
    def architecture(self) -> str:
        return "sm_{}{}".format(*self.capability)
