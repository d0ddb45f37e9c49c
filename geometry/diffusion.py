"""The cosine noise schedule, and the DDIM update that it implies."""

import numpy as np

from .arrays import Array, namespace

TIMESTEPS = 1000


def signal_level(time: Array, timesteps: int = TIMESTEPS) -> Array:
    """Return the cosine curve at a timestep, which is its cumulative alpha to within 0.0002."""
    return namespace(time).cos(((time + 1) / timesteps + 0.008) / 1.008 * np.pi / 2) ** 2


def signal_levels(timesteps: int = TIMESTEPS) -> np.ndarray:
    """Return the cumulative alpha of every timestep, in float64."""
    curve = signal_level(np.arange(-1, timesteps), timesteps)
    return np.cumprod(1 - np.minimum(1 - curve[1:] / curve[:-1], 0.999))


def ddim_coefficients(steps: int, timesteps: int = TIMESTEPS) -> np.ndarray:
    """Return one float32 row (t, a, b, sigma) per step, for `next = a * clean + b * state + sigma * noise`.

    This is DDIM with eta = 1 and the predicted noise substituted. It is worked out in float64: at
    the first step, the variance left for that noise is far below float32's resolution.
    """
    times = np.linspace(timesteps - 1, -1, steps + 1).astype(np.float32).astype(int)[:-1]
    alpha = signal_levels(timesteps)[times]
    next_alpha = np.append(alpha[1:], 1.0)
    variance = (1 - alpha / next_alpha) * (1 - next_alpha) / (1 - alpha)
    state_weight = np.sqrt(np.maximum(1 - next_alpha - variance, 0) / (1 - alpha))
    clean_weight = np.sqrt(next_alpha) - state_weight * np.sqrt(alpha)
    return np.column_stack([times, clean_weight, state_weight, np.sqrt(variance)]).astype(np.float32)
