"""Host memory for a large model that goes to a rank and comes back."""

import concurrent.futures

from benchmarks.measuring import IMPORTS, Figures, allocated, new_kernel

SIZE = 2 << 30
MODEL = "model = torch.nn.Sequential(*(torch.nn.Linear(2048, 2048, False) for _ in range(128)))"


def there_and_back() -> Figures:
    """A CPU rank's device is host memory too, and a TPU's is not. So it is subtracted."""
    for label, cell, devices in (
        ("to two ranks", "-n 2\nmodel.to(device);", 2),
        ("there and back", "-n 1 --out model\nmodel.to(device);", 1),
    ):
        with new_kernel() as kernel, concurrent.futures.ThreadPoolExecutor() as pool:
            kernel.run(IMPORTS + MODEL)
            kernel.run("%%xla_spawn -n 1\npass")
            before = peak = allocated()
            running = pool.submit(kernel.run, f"%%xla_spawn {cell}")
            while concurrent.futures.wait([running], 0.01).not_done:
                peak = max(peak, allocated())
            seconds = running.result().seconds
        yield f"2 GiB {label}", f"{(peak - before) / SIZE - devices:.2f} copies, {seconds:.1f} s"
