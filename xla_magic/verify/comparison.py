"""Compares the plain process's steps with the ranks' records, and words the verdict.

A *difference* shows that the ranks train otherwise, and ends the cell. A *doubt* is a reason why
something was not compared. Gradients that differ are only a doubt if the data or noise differed.
"""

import math
import re
import traceback
from typing import Any, NoReturn

import torch
from torch import Tensor

from xla_magic import origins, phrases
from xla_magic.verify import findings
from xla_magic.verify.records import RankRecord, StepRecord

_FLOAT32_ROUNDING = 2.0**-23
_SETTING = re.compile("xla|tpu|cuda|device|shape|size|rank|process|group|bfloat16|half", re.I)
"""An error with such a word may come of running the cell alone on the CPU, with joined batches."""
_BAD_INDEX = re.compile(r"is out of bounds(?!.* size 1$)|index out of range in self")


class Comparison:
    def __init__(self, ranks: list[RankRecord], plain: RankRecord) -> None:
        self._ranks = ranks
        self._plain = plain
        self._steps = ranks[0].steps
        self._tolerance = 3 * math.sqrt(ranks[0].epsilon)
        self._largest = 0.0
        self._done = 0
        self._first_ratios: dict[tuple[str, int], float] = {}
        self._doubts: dict[str, str] = {}
        """For each thing that was not compared, the reason."""
        self._difference = self._among_ranks()
        self.generators_at_batch: dict[str, bytes] = {}
        """The plain process's `host_generators` as it got its latest batch or began its pass."""

    def compare_gradients(self, weights: list[Tensor]) -> StepRecord:
        """Compare the step that is beginning, and give rank 0's record of it."""
        theirs = self._steps[self._done]
        shapes = [weight.shape for weight in theirs.updated]
        if self._difference or shapes != [weight.shape for weight in weights]:
            raise SystemExit
        expected = _with_zeros(self._plain.steps[-1].gradients, weights)
        actual = _with_zeros(theirs.gradients, weights)
        errors = _errors(actual, expected, self._tolerance)
        if names := self._beyond(theirs, errors):
            if doubt := self._why_incomparable(expected) or self._why_scaled(actual, expected):
                self._doubts.setdefault("gradients", doubt)
            else:
                cause = findings.cause(self._ranks, actual, expected, self._tolerance)
                self._differ(f"the gradient of {names} differs by up to {max(errors):.0%}.", cause)
        self._largest = max([self._largest, *errors])
        return theirs

    def compare_rates(self, has_longer_epochs: bool) -> None:
        """A constant factor is a choice, such as a rate that is scaled by world_size."""
        theirs = self._steps[self._done]
        ours = self._plain.steps[-1]
        steps_too_often = theirs.scheduler_steps > ours.scheduler_steps and not has_longer_epochs
        for number, (rate, plain_rate) in enumerate(zip(theirs.rates, ours.rates, strict=True)):
            if rate == plain_rate == 0:
                continue
            ratio = rate / plain_rate if plain_rate else math.inf
            first = self._first_ratios.setdefault((str(theirs.names), number), ratio)
            text = f"the rate is {rate:.3g} on the ranks and {plain_rate:.3g} in the plain process"
            if ratio < 0.8 * first and ratio < 0.8 and steps_too_often:
                self._differ(f"{text}.", findings.FALLING_RATE)
            if not math.isclose(ratio, first, rel_tol=0.01):
                self._doubts["rates"] = f"That leaves out the schedule, which counts ranks: {text}."

    def compare_updates(self, before: list[Tensor], after: list[Tensor]) -> None:
        theirs = self._steps[self._done]
        expected = [new - old for old, new in zip(before, after, strict=True)]
        actual = [new.float() - old for old, new in zip(before, theirs.updated, strict=True)]
        errors = _errors(actual, expected, 1e-3, rounded_to=after)
        if self._starts_apart():
            self._doubts.setdefault("updates", findings.OTHER_START)
        elif not _are_finite(after):
            self._doubts.setdefault("updates", "the weights are not finite.")
        elif names := self._beyond(theirs, errors):
            cause = findings.ROUNDED if self._tolerance > 0.05 else ""
            self._differ(f"the update of {names} differs, with the same gradient.", cause)
        self._largest = max([self._largest, *errors])
        self._done += 1
        if self._done == len(self._steps):
            raise SystemExit

    def verdict(self, error: BaseException | None) -> dict[str, Any]:
        text = self._difference
        if not text and self._ranks[0].has_prepared_plateau and len(self._ranks) > 1:
            text = findings.PREPARED_PLATEAU
        if not text and self._is_the_cells_fault(error):
            text = "One plain process on the CPU raises an error where the ranks go on:"
        notes = [finding for finding in findings.find(self._ranks) if finding not in text]
        return {"differs": bool(text), "text": text or self._summary(error), "findings": notes}

    def _summary(self, error: BaseException | None) -> str:
        steps = phrases.count(max(step.number for step in self._steps), "step")
        agreement = f"Verified: the ranks agree with one plain process in {steps}."
        agreement += f" The largest difference is {self._largest:.1e}."
        compared = ["the ranks with each other"] if len(self._ranks) > 1 else []
        if self._done < len(self._steps):
            doubt = (
                f"the plain process {'raised the error below' if error else 'took other steps'}."
            )
        elif self._doubts.keys() <= {"rates"}:
            return f"{agreement} {self._doubts.get('rates', '')}".strip()
        else:
            doubt = self._doubts.get("gradients") or self._doubts["updates"]
            parts = ("gradients", "updates", "rates")
            compared += [f"the {part}" for part in parts if part not in self._doubts]
        still = phrases.listed(compared or ["nothing"])
        return f"--verify cannot tell: {doubt}\nStill compared in {steps}: {still}."

    def _is_the_cells_fault(self, error: BaseException | None) -> bool:
        if not (isinstance(error, RuntimeError | IndexError) and self._has_same_shapes()):
            return False
        paths = [frame.filename for frame in traceback.extract_tb(error.__traceback__)]
        if "/torch_xla/" in [path for path in paths if not origins.is_ours(path)][-1]:
            return False
        return bool(_BAD_INDEX.search(str(error)) or not _SETTING.search(str(error)))

    def _among_ranks(self) -> str:
        """Describe the first step at which the ranks differ from each other, if there is one."""
        if len({tuple(len(step.names) for step in record.steps) for record in self._ranks}) > 1:
            return "The ranks differ in their steps, or in the parameters that they train."
        for first, *others in zip(*(record.steps for record in self._ranks), strict=True):
            for rank, other in enumerate(others, 1):
                where = f"At step {first.number}, rank {rank} differs from rank 0 in the"
                if first.rates != other.rates:
                    return f"{where} rate.\n{findings.OWN_RATE}"
                if names := self._apart(first, other.weight_samples, first.weight_samples):
                    return f"{where} weights of {names}.\n{findings.OWN_WEIGHTS}"
                if names := self._apart(first, other.gradient_samples, first.gradient_samples):
                    return f"{where} gradient of {names}.\n{findings.why_own(self._ranks)}"
        return ""

    def _why_incomparable(self, gradients: list[Tensor]) -> str:
        for place in self._ranks[0].noise:
            if not self._plain.is_repeated.get(place):
                return f"the cell draws random numbers that could not be repeated ({place})."
        drawn = self._plain.steps[-1].host_generators.items() - self.generators_at_batch.items()
        if any(drawn - record.steps[self._done].host_generators.items() for record in self._ranks):
            return "the cell draws noise from NumPy or Python, which could not be repeated."
        if self._starts_apart():
            return findings.OTHER_START
        if not _are_finite(gradients):
            return "the gradients are not finite."
        inputs = [record.steps[self._done].inputs for record in self._ranks]
        totals = [sum(inputs), inputs[0]] if len(set(inputs)) == 1 else [sum(inputs)]
        slack = 3 * self._ranks[0].epsilon + 1e-5
        had = self._plain.steps[-1].inputs
        is_same = any(math.isclose(had, total, rel_tol=slack) for total in totals)
        return "" if had and is_same and self._has_same_shapes() else findings.OTHER_DATA

    def _why_scaled(self, actual: list[Tensor], expected: list[Tensor]) -> str:
        """A sum over a fixed batch size is a mean on the ranks, but not of the joined batch."""
        sizes = self._ranks[0].batch_sizes & self._ranks[0].divisors & self._plain.divisors
        means = [gradient / len(self._ranks) for gradient in expected]
        if sizes and max(_errors(actual, means, self._tolerance)) <= self._tolerance:
            return f"the loss is divided by a fixed batch size, {min(sizes):g}. Divide by len(x)."
        return ""

    def _has_same_shapes(self) -> bool:
        shapes = {shape for record in self._ranks for shape in record.input_shapes}
        return self._plain.input_shapes <= shapes

    def _starts_apart(self) -> bool:
        step = self._steps[self._done]
        return bool(self._apart(step, step.weight_samples, self._plain.steps[-1].weight_samples))

    def _apart(self, step: StepRecord, actual: list[Tensor], expected: list[Tensor]) -> str:
        if all(map(_are_identical, actual, expected)):
            return ""
        return self._beyond(step, _errors(actual, expected, self._tolerance))

    def _beyond(self, step: StepRecord, errors: list[float]) -> str:
        """Name the parameters whose error is beyond the tolerance."""
        pairs = zip(step.names, errors, strict=True)
        names = [f"`{name}`" for name, error in pairs if error > self._tolerance]
        if len(names) > 5:
            names[4:] = [f"{len(names) - 4} more"]
        return phrases.listed(names) if names else ""

    def _differ(self, what: str, cause: str) -> NoReturn:
        where = f"The ranks differ from one plain process at step {self._steps[self._done].number}"
        self._difference = phrases.joined("\n", f"{where}: {what}", cause)
        raise SystemExit


def _errors(actual: Any, expected: Any, least_share: float, rounded_to: Any = ()) -> list[float]:
    """Give each tensor's relative error. One below `least_share` of them all is mostly rounding."""
    sizes = list(map(findings.norm, expected))
    floor = least_share * math.hypot(*sizes) + 1e-30
    gaps = [findings.norm(value - wanted) for value, wanted in zip(actual, expected, strict=True)]
    for number, weight in enumerate(rounded_to):
        gaps[number] = max(gaps[number] - _FLOAT32_ROUNDING * findings.norm(weight), 0)
    errors = [gap / max(size, floor) for gap, size in zip(gaps, sizes, strict=True)]
    return [math.inf if math.isnan(error) else error for error in errors]


def _are_finite(tensors: list[Tensor]) -> bool:
    return all(tensor.isfinite().all() for tensor in tensors)


def _are_identical(first: Tensor, second: Tensor) -> bool:
    return first.nan_to_num().equal(second.nan_to_num())


def _with_zeros(gradients: list[Tensor | None], weights: list[Tensor]) -> list[Tensor]:
    pairs = zip(gradients, weights, strict=True)
    return [torch.zeros_like(weight) if grad is None else grad for grad, weight in pairs]
