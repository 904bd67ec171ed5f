"""What `match` and `dedupe` report about a run, however they scored its pairs."""

from typing import NamedTuple

from costheta._typing import Array
from costheta.engine.hits import Pairs
from costheta.tasks.records.plan import LinkagePlan
from costheta.tasks.records.task_inputs import TaskInput


class RunSummary(NamedTuple):
    """The inputs of a run, and how they were compared."""

    inputs: list[TaskInput]
    kind: str
    plan: LinkagePlan
    uses_evidence: bool  # as opposed to cosine scoring
    text_field_indices: list[int]
    missing_row_counts: list[int]  # for each input, the rows that can match nothing


class RowMatches(NamedTuple):
    """Pairs of rows, sorted by left row and then by descending score."""

    pairs: Pairs
    next_best_scores: Array  # (pair,), with NaN if there is no other candidate
    best_scores: Array  # of each left row that has any candidate


NO_ROW = -1


class RowGroups(NamedTuple):
    """Arrays with an element for each row of a deduplicated table."""

    representatives: Array  # the kept row of its group, or `NO_ROW` if it has an existing row
    existing_rows: Array  # its duplicate in the existing table, or `NO_ROW`
    scores: Array  # with either of those, or NaN for an empty row
