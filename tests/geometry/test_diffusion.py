import numpy as np
import pytest
from diffdet.geometry.diffusion import ddim_coefficients, signal_levels


def test_schedule_is_upstreams(shared):
    buffers = np.load(shared / "parity" / "diffusiondet_r50" / "buffers.npz")
    np.testing.assert_allclose(signal_levels(), buffers["alphas_cumprod"], rtol=1e-9)


@pytest.mark.parametrize(("steps", "times"), [(1, [999]), (3, [999, 665, 332]), (4, [999, 749, 499, 249])])
def test_timesteps(steps, times):
    assert ddim_coefficients(steps)[:, 0].tolist() == times


@pytest.mark.parametrize("steps", [2, 5, 100])
def test_a_step_keeps_the_forward_process_marginals(steps):
    time, clean_weight, state_weight, sigma = ddim_coefficients(steps).astype(float).T
    alpha = signal_levels()[time.astype(int)]
    next_alpha = np.append(alpha[1:], 1)
    np.testing.assert_allclose(clean_weight + state_weight * np.sqrt(alpha), np.sqrt(next_alpha), atol=1e-6)
    np.testing.assert_allclose(state_weight**2 * (1 - alpha) + sigma**2, 1 - next_alpha, atol=1e-6)
