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
    time, of_clean, of_state, sigma = ddim_coefficients(steps).astype(float).T
    now = signal_levels()[time.astype(int)]
    following = np.append(now[1:], 1)
    np.testing.assert_allclose(of_clean + of_state * np.sqrt(now), np.sqrt(following), atol=1e-6)
    np.testing.assert_allclose(of_state**2 * (1 - now) + sigma**2, 1 - following, atol=1e-6)
