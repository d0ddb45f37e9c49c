"""The cosine noise schedule, and the DDIM update that it implies."""

import numpy as np

from .arrays import Array, namespace

TIMESTEPS = 1000


def signal_level(time: Array, timesteps: int = TIMESTEPS) -> Array:
    """The cosine curve at a timestep: its cumulative alpha, to within 0.0002."""
    return namespace(time).cos(((time + 1) / timesteps + 0.008) / 1.008 * np.pi / 2) ** 2


def signal_levels(timesteps: int = TIMESTEPS) -> np.ndarray:
    """The cumulative alpha of every timestep, in float64."""
    curve = signal_level(np.arange(-1, timesteps), timesteps)
    return np.cumprod(1 - np.minimum(1 - curve[1:] / curve[:-1], 0.999))


def ddim_coefficients(steps: int, timesteps: int = TIMESTEPS) -> np.ndarray:
    """One float32 row (t, a, b, sigma) per step, for `next = a * clean + b * state + sigma * noise`.

    This is DDIM with eta = 1 and the predicted noise substituted. It is worked out in float64: at
    the first step, the variance left for that noise is far below float32's resolution.
    """
    times = np.linspace(timesteps - 1, -1, steps + 1).astype(np.float32).astype(int)[:-1]
    now = signal_levels(timesteps)[times]
    following = np.append(now[1:], 1.0)
    variance = (1 - now / following) * (1 - following) / (1 - now)
    of_state = np.sqrt(np.maximum(1 - following - variance, 0) / (1 - now))
    of_clean = np.sqrt(following) - of_state * np.sqrt(now)
    return np.column_stack([times, of_clean, of_state, np.sqrt(variance)]).astype(np.float32)
