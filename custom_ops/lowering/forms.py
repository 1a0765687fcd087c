"""Choose the launches of a step: which kernels, fused how far, with which tiles, at which size."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from onnxopt.custom_ops.ir import plan
from onnxopt.custom_ops.ir.ops import FusedOp
from onnxopt.custom_ops.ir.sizes import Dim, Hint, evaluate, is_positive, product
from onnxopt.custom_ops.lowering import registry
from onnxopt.custom_ops.lowering.context import Context, at_least_one
from onnxopt.custom_ops.lowering.emission.launches import launch
from onnxopt.custom_ops.lowering.kernel_record import KernelRecord
from onnxopt.custom_ops.lowering.tiling.schedules import Chooser, Schedule, Task, Usage, by_rule


@dataclass(frozen=True)
class Candidate:
    """A schedule for a task, and the variant of a step that tries it."""

    task: Task
    schedule: Schedule
    step: int
    variant: int


@dataclass(frozen=True)
class _Form:
    """One way to compute an operator, launch by launch."""

    launches: tuple[tuple[KernelRecord, Schedule], ...]
    replacement: tuple[Task, Schedule] | None = None  # for the autotuner: how it differs

    @property
    def domain(self) -> Dim:
        return product(record.domain for record, _ in self.launches)


@dataclass(frozen=True)
class Variants:
    """The launches of one step. `bytes_moved` counts those that run."""

    launches: tuple[plan.Launch, ...]
    bytes_moved: Dim
    candidates: tuple[Candidate, ...]


def lower_operator(context: Context, op: FusedOp, choose: Chooser) -> Variants:
    """Return a variant for each hinted shape's form, and one for each autotuning candidate."""
    work = sum(product(x.shape) for x in (*op.reads[:1], op.output))
    reachable: list[tuple[_Form, int]] = []  # each with the work from which it runs
    special: dict[Dim, _Form] = {}  # by domain
    alternatives: list[_Form] = []
    before: Usage | None = None
    for amount, hint in sorted({evaluate(work, hint): hint for hint in context.hints}.items()):
        form, *others = _forms(context, op, hint, choose)
        alternatives += others
        if form.domain != 1:
            special.setdefault(form.domain, form)
            continue
        record, schedule = form.launches[-1]
        usage = Usage(schedule, amount, at_least_one(record.drafted(schedule).blocks, hint))
        if not before:
            reachable.append((form, 0))
        elif form != reachable[-1][0]:
            least = max(record.switch_point(before, usage), before.work + 1)
            reachable.append((form, min(least, amount)))
        before = usage

    if not reachable:
        general = _forms(context, op, hint, lambda task: (_general_default(context, task),))
        reachable.append((general[0], 0))
    forms: list[tuple[_Form, Dim]] = []
    elsewhere: Dim = 1
    for domain, form in special.items():
        forms.append((form, elsewhere * domain))
        elsewhere *= 1 - domain
    forms += [(form, elsewhere * when) for form, when in _dispatch(reachable, work)]
    forms += [(form, 0) for form in alternatives]
    launches, candidates = [], []
    moved: Dim = 0
    for variant, (form, when) in enumerate(forms, start=1 if len(forms) > 1 else 0):
        for record, schedule in form.launches:
            launches.append(launch(record, schedule, when, form.domain, variant))
            moved += registry.bytes_moved(context, record.op) * when
        if form.replacement:
            candidates.append(Candidate(*form.replacement, context.builder.step, variant))
    return Variants(tuple(launches), moved, tuple(candidates))


def _dispatch(thresholds: Sequence[tuple[_Form, int]], work: Dim) -> list[tuple[_Form, Dim]]:
    """Pair each form with a size that is 1 where `work` lies between its threshold and the next."""
    conditions = []
    reaches_this: Dim = 1
    for (form, _), (_, next_threshold) in itertools.pairwise(thresholds):
        reaches_next = is_positive(work - next_threshold + 1)
        conditions.append((form, reaches_this - reaches_next))
        reaches_this = reaches_next
    last_form, _ = thresholds[-1]
    return [*conditions, (last_form, reaches_this)]


def _records(context: Context, op: FusedOp) -> list[KernelRecord]:
    return context.once(op, lambda: [kind(context, op) for kind in registry.records_for(op)])


def _default(
    context: Context, op: FusedOp, hint: Hint, records: Iterable[KernelRecord]
) -> Schedule:
    """With no kernel that is worth it, the default is the split that takes the fewest launches."""
    return next(filter(None, (record.default(hint) for record in records)), None) or min(
        map(Schedule.split, op.splits),
        key=lambda way: len(_forms_with(context, op, way, hint, by_rule)[0].launches),
    )


def _general_default(context: Context, task: Task) -> Schedule:
    """Return the default among the kernels that take any shape."""
    records = (record for record in _records(context, task.op) if record.domain == 1)
    return _default(context, task.op, task.hint, records)


def _task(context: Context, op: FusedOp, hint: Hint) -> Task:
    records, splits = _records(context, op), [Schedule.split(way) for way in op.splits]
    default = _default(context, op, hint, records)
    chosen = [record for record in records if record.name == default.kernel]
    rivals = chosen if any(record.orders_its_own_sums for record in chosen) else records
    others = itertools.chain(splits, *(record.candidates(hint) for record in rivals))
    alternatives = (each for record in chosen for each in record.alternatives(hint))
    return Task(op, hint, [record.details for record in records], default, others, alternatives)


def _forms(context: Context, op: FusedOp, hint: Hint, choose: Chooser) -> list[_Form]:
    """Return the chosen form, and then one for each alternative, of `op` or of its parts."""
    task = _task(context, op, hint)
    chosen, *alternatives = choose(task)
    forms = _forms_with(context, op, chosen, hint, choose)
    for schedule in alternatives:
        launches = _forms_with(context, op, schedule, hint, by_rule)[0].launches
        forms.append(_Form(launches, (task, schedule)))
    return forms


def _forms_with(
    context: Context, op: FusedOp, schedule: Schedule, hint: Hint, choose: Chooser
) -> list[_Form]:
    if schedule.kernel not in op.splits:
        (record,) = (r for r in _records(context, op) if r.name == schedule.kernel)
        return [_Form(((record, schedule),))]
    by_part = [_forms(context, part, hint, choose) for part in op.splits[schedule.kernel]]
    chosen = [forms[0] for forms in by_part]
    forms = [_joined(chosen)]
    for index, (_, *alternatives) in enumerate(by_part):
        forms += [_joined([*chosen[:index], form, *chosen[index + 1 :]]) for form in alternatives]
    return forms


def _joined(parts: Sequence[_Form]) -> _Form:
    launches = tuple(launch for part in parts for launch in part.launches)
    return _Form(launches, next((part.replacement for part in parts if part.replacement), None))
