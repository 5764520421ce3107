"""Every use of a JAX name that is not public, and every difference between JAX versions."""

from jax.experimental.mosaic.gpu import utils as mosaic_utils

__all__ = ["mosaic_utils"]
