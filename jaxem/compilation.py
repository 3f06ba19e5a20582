"""`jax.jit` for the programs that jaxem starts itself."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

import jax

from jaxem.trees import is_eager

T = TypeVar("T")

# For each product, XLA would compile and time dozens of Triton kernels, of which none uses the tensor cores at full
# precision. Its choice, and so the last bits of a result, could also differ from one process to the next.
GPU_OPTIONS = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}


class Program(Generic[T]):
    """A compiled function. JAX takes options only for a whole program, so inside a transformation there are none."""

    def __init__(self, function: Callable[..., T], static_argnums: int | tuple[int, ...] = ()) -> None:
        self._plain: Any = jax.jit(function, static_argnums=static_argnums)
        self._on_gpu: Any = jax.jit(function, static_argnums=static_argnums, compiler_options=GPU_OPTIONS)

    def __call__(self, *args: Any) -> T:
        return (self._on_gpu if jax.default_backend() == "gpu" and is_eager(args) else self._plain)(*args)

    def n_compiled(self) -> int:
        return self._plain._cache_size() + self._on_gpu._cache_size()
