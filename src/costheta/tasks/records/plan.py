"""`LinkagePlan`, which reports how `match` or `dedupe` compared rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from costheta.tasks.records.task_inputs import TaskInput


@dataclass(frozen=True)
class FieldPlan:
    """One compared field of a `LinkagePlan`.

    Attributes:
        columns: Its columns in the first table. Several are joined as one text.
        other_columns: The columns of the second table that they are aligned with, if any.
        type: How its values are compared, such as "name", "date" or "amount".
        weight: Its weight in the score, relative to the other fields.

    Examples:
        >>> import costheta as ct
        >>> plans = []
        >>> _ = ct.dedupe(["Acme Corp", "Globex"], on_plan=plans.append)
        >>> plans[0].fields
        [FieldPlan(columns=['text'], other_columns=[], type='name', weight=1.0)]
    """

    columns: list[str]
    other_columns: list[str]
    type: str
    weight: float


@dataclass(frozen=True)
class LinkagePlan:
    """The choices that `match` or `dedupe` made from the data. It prints as a table.

    Attributes:
        fields: The compared fields, by descending weight.
        min_score: The threshold.
        ignored: The reason why each other column of the first table was not compared.
        other_ignored: The columns of the second table that were not compared.
        must_agree: The columns in which two rows must not differ.
        sufficient: The columns in which agreement alone makes a match.

    Examples:
        >>> import costheta as ct
        >>> _ = ct.dedupe(["Acme Corp", "Globex"], on_plan=print)
        text  name  1.00
        Threshold: 0.75
    """

    fields: list[FieldPlan]
    min_score: float
    ignored: dict[str, str] = field(default_factory=dict)
    other_ignored: list[str] = field(default_factory=list)
    must_agree: list[str] = field(default_factory=list)
    sufficient: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        """Return a line for each field, and then the ignored columns, rules and threshold."""
        labels = list(map(_format_columns, self.fields))
        label_width = max(map(len, labels))
        type_width = max(len(field_plan.type) for field_plan in self.fields)
        lines = [
            f"{label:<{label_width}}  {field_plan.type:<{type_width}}  {field_plan.weight:.2f}"
            for label, field_plan in zip(labels, self.fields, strict=True)
        ]
        sections = {
            "Ignored": [f"{name} ({reason})" for name, reason in self.ignored.items()],
            "Ignored in the second table": self.other_ignored,
            "Must agree": self.must_agree,
            "Sufficient": self.sufficient,
        }
        lines += [f"{title}: {', '.join(items)}" for title, items in sections.items() if items]
        return "\n".join([*lines, f"Threshold: {self.min_score:g}"])


type PlanCallback = Callable[[LinkagePlan], object]


def build_field_plans(
    inputs: Sequence[TaskInput], types: Sequence[str], weights: Sequence[float]
) -> list[FieldPlan]:
    """Return the plan of each field of `inputs`, by descending weight."""
    other_fields = inputs[1].fields if len(inputs) > 1 else [[] for _ in types]
    rounded_weights = [round(weight, 4) for weight in weights]
    field_plans = map(FieldPlan, inputs[0].fields, other_fields, types, rounded_weights)
    return sorted(field_plans, key=lambda field_plan: -field_plan.weight)


def _format_columns(field_plan: FieldPlan) -> str:
    label = " + ".join(field_plan.columns)
    if field_plan.other_columns in ([], field_plan.columns):
        return label
    return f"{label} = {' + '.join(field_plan.other_columns)}"
