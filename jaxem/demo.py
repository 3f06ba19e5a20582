"""Fits a Gaussian mixture to the pixels of a photograph. Run `python -m jaxem.demo`."""

import time

import jax
import numpy as np

import jaxem

_COMPONENTS, _RESTARTS = 8, 4


def main() -> None:
    try:
        from sklearn.datasets import load_sample_image

        photograph = load_sample_image("china.jpg")
    except ImportError as error:
        raise SystemExit(f'The demo needs its extra ({error}). In a checkout, run: pip install ".[demo]"') from error
    pixels = jax.device_put(photograph.reshape(-1, 3))
    model = jaxem.Mixture(jaxem.Gaussian("full"), _COMPONENTS)
    print(f"Fitting {_COMPONENTS} Gaussians to {len(pixels):,} RGB pixels, with {_RESTARTS} restarts.")
    print(f"Device: {pixels.device.device_kind} ({jax.default_backend()}), jax {jax.__version__}", flush=True)

    started = time.perf_counter()
    result = jax.block_until_ready(jaxem.fit(model, pixels, key=jax.random.key(0), n_init=_RESTARTS))
    seconds = time.perf_counter() - started

    print(f"\n{result}\n\nweight   red green  blue")
    weights, means = jax.device_get((result.params.weights, result.params.components.means))
    for k in np.argsort(-weights):
        print(f"{weights[k]:6.3f}" + "".join(f"{value:6.0f}" for value in means[k]))
    passes = int(np.sum(np.asarray(result.restarts.n_iter)))
    print(f"\nTime: {seconds:.1f} s for {passes} passes over the pixels, compilation included.")


if __name__ == "__main__":
    main()
