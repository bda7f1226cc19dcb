"""The C kernels give torch's outputs and gradients, on each instruction set that this machine can run."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from hatch_build import compile_command
from impala import native
from impala.config.schema import ModelConfig
from impala.envs.atari.frames import _area_weights
from impala.nets.all_reduce import AllReduce
from impala.nets.delta_conv import OverTime, StepByStep
from impala.nets.mlp import MLP
from impala.nets.normalizers import Normalizer
from impala.nets.torsos import make_torso
from impala.spec import Input
from impala.unroll import push_frame
from tests.end_to_end.harness import need

ROOT = Path(__file__).parents[2]
INSTRUCTION_SETS = native.kernels.instruction_sets() if native.IS_BUILT else ("none",)

cases = st.fixed_dictionaries(
    {
        "torso": st.sampled_from(["shallow", "nature"]),
        "side": st.integers(36, 61),
        "width": st.sampled_from([7, 64, 100]),
        "steps": st.integers(1, 5),
        "envs": st.integers(1, 3),
        "changed": st.sampled_from([0.0, 0.001, 0.03, 1.0]),  # The share of the bytes that changes at each step.
        "adaptive": st.booleans(),
        "seed": st.integers(0, 1000),
    }
)
USUAL = {
    "torso": "shallow",
    "side": 84,
    "width": 0,
    "steps": 4,
    "envs": 3,
    "changed": 0.001,
    "adaptive": True,
    "seed": 0,
}
LARGEST = USUAL | {"torso": "nature", "side": 160, "width": 64, "steps": 2, "envs": 1}


@pytest.fixture(autouse=True, scope="module")
def built():
    need(native.IS_BUILT, "the C extension")


def build(torso, side, width, steps, envs, changed, adaptive, seed):
    """Return a normaliser, a torso and images [T, B, side, side, 4]."""
    torch.manual_seed(seed)
    images = torch.randint(256, (steps, envs, side, side, 4), dtype=torch.uint8)
    for t in range(1, steps):
        images[t] = images[t].where(torch.rand(images[t].shape) < changed, images[t - 1])

    screen = Input(kind="image", shape=(side, side, 4), dtype="uint8", stacked=True, span=255)
    normalizer = Normalizer(screen, adaptive, AllReduce())
    # Three images give some pixels so small a deviation that they reach the normaliser's limit.
    normalizer.update(torch.randint(256, (3, side, side, 4), dtype=torch.uint8), torch.ones(3, dtype=torch.bool))
    module = make_torso(torso, normalizer.shape, ModelConfig(width=width))
    for parameter in module.parameters():
        parameter.data.add_(torch.randn_like(parameter), alpha=0.02)  # Biases start as zeros, which would hide them.
    return normalizer, module, images


def plainly(normalizer, torso, images):
    return torso(normalizer(images.flatten(0, 1), torch.float32))


def is_near_a_kink(normalizer, torso, images):
    """Say whether rounding could decide if some ReLU passes its gradient."""
    x = normalizer(images.flatten(0, 1), torch.float32)
    for layer in [*torso.convolutions, *torso.dense]:
        if isinstance(layer, torch.nn.ReLU) and x.abs().min() < 2e-5:
            return True
        x = layer(x)
    return False


@pytest.mark.parametrize("instruction_set", INSTRUCTION_SETS)
@settings(max_examples=12)
@given(case=cases, threads=st.integers(1, 2))
@example(case=USUAL, threads=2)
@example(case=LARGEST, threads=1)
def test_the_learners_side_gives_torchs_outputs_and_gradients(instruction_set, case, threads):
    normalizer, torso, images = build(**case)
    parameters = list(torso.parameters())
    expected = plainly(normalizer, torso, images)
    of_features = torch.randn_like(expected)

    torch.set_num_threads(threads)
    try:
        features = OverTime(normalizer, torso, instruction_set)(images)
        gradients = torch.autograd.grad(features, parameters, of_features)
    finally:
        torch.set_num_threads(1)

    torch.testing.assert_close(features, expected, atol=1e-4, rtol=0)
    tolerance = 0.03 if is_near_a_kink(normalizer, torso, images) else 1e-4
    for gradient, right in zip(gradients, torch.autograd.grad(expected, parameters, of_features), strict=True):
        assert (gradient - right).norm() <= tolerance * right.norm()


@pytest.mark.parametrize("instruction_set", INSTRUCTION_SETS)
@settings(max_examples=12)
@given(case=cases)
@example(case=USUAL)
@example(case=LARGEST)
@torch.no_grad()
def test_an_actors_side_gives_torchs_outputs(instruction_set, case):
    normalizer, torso, images = build(**case)
    step_by_step = StepByStep(normalizer, torso, instruction_set)
    features = torch.cat([step_by_step(row[None]) for row in images])
    torch.testing.assert_close(features, plainly(normalizer, torso, images), atol=1e-4, rtol=0)


@pytest.mark.parametrize("instruction_set", INSTRUCTION_SETS)
@settings(max_examples=12)
@given(
    rows=st.integers(1, 70),
    inputs=st.sampled_from([1, 4, 17, 64]),
    width=st.sampled_from([64, 128]),
    size=st.sampled_from([0.01, 1, 100]),
)
def test_the_mlp_gives_torchs_outputs_and_gradients(instruction_set, rows, inputs, width, size):
    torch.manual_seed(rows)
    mlp = MLP(torch.nn.Linear(inputs, width), torch.nn.Linear(width, width), instruction_set)
    x = (size * torch.randn(rows, inputs)).requires_grad_()
    of_features = torch.randn(rows, width)
    features = mlp(x)
    assert features.grad_fn.name() == "_LayersBackward"
    expected = torch.nn.Sequential(*mlp)(x)
    torch.testing.assert_close(features, expected, atol=2e-5, rtol=0)
    gradients = [torch.autograd.grad(y, [x, *mlp.parameters()], of_features) for y in (features, expected)]
    torch.testing.assert_close(*gradients, atol=1e-4 * max(1, size), rtol=1e-4)
    with torch.no_grad():
        assert mlp(x).equal(features)
        assert mlp(x * torch.nan).isnan().all()


def test_a_loss_can_penalise_the_mlps_gradient():
    torch.manual_seed(0)
    mlp = MLP(torch.nn.Linear(3, 64), torch.nn.Linear(64, 64))
    x = torch.randn(5, 3, requires_grad=True)

    def gradients_of_penalty(module):
        [slope] = torch.autograd.grad(module(x).square().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), list(mlp.parameters()))

    expected = gradients_of_penalty(torch.nn.Sequential(*mlp))
    torch.testing.assert_close(gradients_of_penalty(mlp), expected, atol=1e-4, rtol=1e-4)


@torch.no_grad()
def test_weights_that_are_not_finite_show_in_the_features():
    normalizer, torso, images = build(**USUAL)
    torso.convolutions[0].weight[0, 0, 0, 0] = torch.nan
    assert OverTime(normalizer, torso)(images).isnan().all()


@settings(max_examples=30)
@given(height=st.sampled_from([210, 214, 230, 250]), side=st.integers(36, 160), seed=st.integers(0, 1000))
def test_shrinking_what_changed_gives_the_mean_over_each_area(height, side, seed):
    random = np.random.default_rng(seed)
    screens = random.integers(256, size=(2, height, 160), dtype=np.uint8)
    previous, greys = np.zeros((2, *screens.shape), np.uint8)
    palette = np.arange(256, dtype=np.int16)
    stale = np.zeros(height, np.uint16)
    frame = np.zeros((side, side), np.uint8)
    for line, x in ((0, 0), (0, 0), (height - 1, 159), *random.integers((height, 160), size=(8, 2))):
        screens[x % 2, line, x : x + line % 40 + 1] ^= 255
        for which in (0, 1):
            assert native.kernels.to_grey(screens[which], palette, previous[which], greys[which], stale)
        native.kernels.shrink(*greys, stale, frame, side)
        exact = _area_weights(height, side) @ screens.max(0) @ _area_weights(160, side).T
        assert np.abs(frame - exact).max() < 0.501


@pytest.mark.parametrize("is_built", [True, False])
def test_a_new_frame_goes_to_the_front_of_its_stack_and_a_first_one_stands_alone(monkeypatch, is_built):
    monkeypatch.setattr(native, "IS_BUILT", is_built)
    stacks = np.random.default_rng(0).integers(256, size=(2, 5, 7, 4), dtype=np.uint8)
    frames = np.arange(70, dtype=np.uint8).reshape(2, 5, 7)
    expected = np.concatenate([frames[..., None], stacks[..., :3]], -1)
    expected[1, ..., 1:] = 0
    push_frame(stacks, frames, np.array([False, True]), out=stacks)
    np.testing.assert_array_equal(stacks, expected)


def test_layers_and_buffers_that_do_not_fit_are_refused():
    fastest = INSTRUCTION_SETS[0]
    for layers in ([], [(8, 2, 16)], [(8, 4, 24)], [(8, 4, 16), (40, 2, 32)], [(8, 4, 16), (4, 0, 32)]):
        with pytest.raises(ValueError, match="do not fit"):
            native.kernels.plan(84, layers, 64, fastest)
    network, _ = native.kernels.plan(84, [(8, 4, 16)], 64, fastest)
    pixels = np.zeros((84, 84, 4), np.float32)
    too_few = np.zeros(5, np.float32)
    with pytest.raises(ValueError, match="wrong size"):
        native.kernels.forward(network, too_few, pixels, pixels, 5.0, b"", np.zeros(64, np.float32), 1, 0, 1)


# It loads the library that its first argument names in the place of the installed one, and then runs pytest.
WITH_OTHER_KERNELS = """
import importlib.util, sys, pytest
spec = importlib.util.spec_from_file_location("impala.native._kernels", sys.argv[1])
sys.modules[spec.name] = importlib.util.module_from_spec(spec)
sys.exit(pytest.main(sys.argv[2:]))
"""


@pytest.mark.extended
def test_the_kernels_compile_with_no_warning_and_pass_under_the_sanitizers(tmp_path):
    library = tmp_path / "_kernels.abi3.so"
    strict = ["-Wall", "-Wextra", "-Wconversion", "-Werror"]
    subprocess.run(compile_command(ROOT, library, *strict), check=True)
    sanitized = ["-O1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    subprocess.run(compile_command(ROOT, library, *sanitized), check=True)

    runtime = subprocess.check_output(["cc", "-print-file-name=libasan.so"], text=True).strip()
    need(Path(runtime).exists(), "AddressSanitizer")
    # Python keeps much until it exits, which would all count as leaks.
    environment = os.environ | {"LD_PRELOAD": runtime, "ASAN_OPTIONS": "detect_leaks=0"}
    arguments = [library, __file__, "-q", "-s", "-m", "not extended", "-p", "no:cacheprovider"]
    subprocess.run([sys.executable, "-c", WITH_OTHER_KERNELS, *arguments], cwd=ROOT, env=environment, check=True)
