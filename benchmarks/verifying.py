"""How long --verify takes, beside the steps that it compares."""

from benchmarks.measuring import Figures, beside, in_turns, new_kernel, timed
from tests.test_examples import cells


def quick_start() -> Figures:
    *setup, training, _ = cells("quickstart")
    step = "        xm.optimizer_step(optimizer)\n"
    three_steps = training.replace("for epoch", "steps = 0\nfor epoch").replace(
        step, f"{step}        if (steps := steps + 1) == 3: raise SystemExit\n"
    )
    verifying = training.replace("%%xla_spawn", "%%xla_spawn --verify")
    with new_kernel() as kernel:
        for cell in setup[1:]:
            kernel.run(cell)
        assert "Verified" in kernel.run(verifying).printed
        alone, verified = in_turns(
            timed(kernel, three_steps, 1), timed(kernel, verifying, 1), turns=5
        )
    yield "The quick start's first three steps", f"{alone:.3f} s"
    yield "The same with --verify", beside(verified, alone)
