"""Render a page: a side-by-side report with a card for each left row, or one plain table."""

import base64
import io
import itertools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element

import numpy as np
import polars as pl

from costheta._typing import Array
from costheta.datasets.dataset import resolve_stored_paths
from costheta.engine import threads
from costheta.report.html.highlighting import TermHighlighter
from costheta.report.html.layouts import HtmlReport, ReportTable
from costheta.report.html.markup import (
    MAX_CELL_LENGTH,
    MAX_EXCERPT_LENGTH,
    create_element,
    create_excerpt,
    describe_omitted_columns,
    extract_cell_texts,
    truncate_column_name,
    write_page,
)
from costheta.report.html.slider import SliderScale, create_slider
from costheta.tables.texts import to_text_list

type _TermsByField = dict[int, set[str]]

_MAX_PAIR_COUNT = 2000
_MAX_IMAGE_PAIR_COUNT = 400
_MAX_UNMATCHED_COUNT = 100
_MAX_COLUMN_COUNT = 8
_MAX_UNCOMPARED_LENGTH = 80  # characters of a cell that was not compared
_THUMBNAIL_SIDE_LENGTH = 200
_THUMBNAIL_JPEG_QUALITY = 75
_NON_DETAIL_COLUMNS = {"left", "right", "score", "why"}


_MAX_TABLE_ROW_COUNT = 2000
_MAX_TABLE_COLUMN_COUNT = 40


def write_report(report: HtmlReport, summary: str, path: Path) -> int:
    """Write `report` to `path`, and return the number of omitted result rows."""
    renderer = _PageRenderer(report)
    content = []
    if len(report.pairs):
        content.append(create_slider(report, renderer.scale))
    if cards := list(renderer.iter_cards()):
        tables = report.left, report.right
        titles = [create_element("h2", table.title, dir="auto") for table in tables]
        content.append(create_element("div.titles", *titles))
        content.append(create_element("div", *cards, id="cards"))
    content.append(create_element("div", id="near-threshold"))
    write_page(path, report.title, summary, renderer.build_notes(), content)
    return renderer.omitted_row_count


def sample_pairs(left_indices: Array, threshold_indices: Array, max_count: int) -> Array:
    """Return the sorted indices of at most `max_count` pairs, stratified by score.

    The pairs must be in descending order of score within each left row. Half of the sample is drawn
    round-robin from the score strata, however small. The rest are the best pairs of the left rows
    that were drawn, or of every left row if there are few enough.
    """
    pair_count = len(left_indices)
    if pair_count <= max_count:
        return np.arange(pair_count)
    stratified_count = max_count // 2
    strata = (threshold_indices + 1) * stratified_count // (threshold_indices.max() + 2)
    permutation = np.random.default_rng(0).permutation(pair_count)
    draw_rounds = np.empty(pair_count, np.int64)
    draw_rounds[permutation] = _count_previous_occurrences(strata[permutation])
    drawn_indices = np.argsort(draw_rounds, kind="stable")[:stratified_count]

    priorities = _count_previous_occurrences(left_indices)  # the rank within the left row
    left_row_count = np.count_nonzero(priorities == 0)
    if left_row_count > stratified_count:
        priorities[~np.isin(left_indices, left_indices[drawn_indices])] += pair_count
    priorities[drawn_indices] = -1
    return np.sort(np.argsort(priorities * pair_count + draw_rounds, kind="stable")[:max_count])


def _count_previous_occurrences(keys: Array) -> Array:
    counts = pl.DataFrame({"key": keys}).select(pl.int_range(pl.len()).over("key"))
    return counts.to_series().to_numpy(writable=True)


class _PageRenderer:
    """Selects the pairs to display, and renders their cards and the notes."""

    def __init__(self, report: HtmlReport) -> None:
        self._report = report
        pairs = report.pairs.sort("left", "score", descending=[False, True], maintain_order=True)
        left_indices = pairs["left"].to_numpy()
        scores = pairs["score"].to_numpy()
        self.scale = SliderScale.from_scores(scores, report.min_score)
        threshold_indices = self.scale.find_threshold_indices(scores)
        max_count = _MAX_IMAGE_PAIR_COUNT if report.right.contains_images else _MAX_PAIR_COUNT
        sample_indices = sample_pairs(left_indices, threshold_indices, max_count)
        self._pairs = pairs[sample_indices]
        self._threshold_indices = threshold_indices[sample_indices].tolist()
        self._unmatched_indices = report.unmatched_indices[:_MAX_UNMATCHED_COUNT].tolist()

        sampled_left = left_indices[sample_indices]
        pair_counts = left_indices.searchsorted(sampled_left, "right")
        pair_counts -= left_indices.searchsorted(sampled_left, "left")
        self._pair_count_by_left = dict(zip(self._pairs["left"], pair_counts.tolist(), strict=True))
        self._left = _RowRenderer(
            report.left, [*self._pair_count_by_left, *self._unmatched_indices]
        )
        self._right = _RowRenderer(report.right, self._pairs["right"].to_list())
        texts = [*self._left.iter_compared_texts(), *self._right.iter_compared_texts()]
        self._highlighter = None
        if report.analyzer and texts:
            self._highlighter = TermHighlighter(texts, report.analyzer)

    @property
    def omitted_row_count(self) -> int:
        total_count = len(self._report.pairs) + len(self._report.unmatched_indices)
        return total_count - len(self._pairs) - len(self._unmatched_indices)

    def iter_cards(self) -> Iterator[Element]:
        entries = zip(self._pairs.iter_rows(named=True), self._threshold_indices, strict=True)
        for left_index, group in itertools.groupby(entries, lambda entry: entry[0]["left"]):
            yield self._create_card(left_index, list(group))
        for left_index in self._unmatched_indices:
            yield self._create_card(left_index, [])

    def _create_card(self, left_index: int, entries: list[tuple[dict[str, Any], int]]) -> Element:
        """Create the card of a left row. Each entry is a pair and its threshold index."""
        highlighter = self._highlighter
        left_terms = self._left.get_terms(left_index, highlighter)
        matched_terms: _TermsByField = {field: set() for field in left_terms}
        list_items = []
        for pair, threshold_index in entries:
            right_terms = self._right.get_terms(pair["right"], highlighter)
            shared_terms = {}
            for field, terms in left_terms.items():
                shared_terms[field] = terms & right_terms.get(field, set())
                matched_terms[field] |= shared_terms[field]
            record = self._right.create_record(pair["right"], highlighter, shared_terms)
            if contributions := pair.get("why"):
                record.append(create_element("p.note", *create_excerpt(contributions), dir="auto"))
            score = self._create_score(pair)
            list_items.append(
                create_element("li.row", score, record, data_threshold_index=threshold_index)
            )

        left_record = self._left.create_record(left_index, highlighter, matched_terms)
        left_cell = create_element("div.left", left_record)
        plural = self._report.right_noun.plural
        if not entries:
            list_items.append(create_element("li.empty", f"No {plural}"))
        elif len(entries) < self._pair_count_by_left[left_index]:
            note = f"{len(entries):,} of {self._pair_count_by_left[left_index]:,} {plural} shown"
            left_cell.append(create_element("p.note", note))
        return create_element("section.card", left_cell, create_element("ol", *list_items))

    def _create_score(self, pair: dict[str, Any]) -> Element:
        score = pair["score"]
        children = [create_element("data", self.scale.format_score(score), value=score)]
        for name, value in pair.items():
            if name in _NON_DETAIL_COLUMNS or value is None or value is False or value == "":
                continue
            if value is True:
                children.append(create_element("span.flag", name))
            elif isinstance(value, float):
                children.append(create_element("span", f"{name} {value:.3f}"))
            else:
                isolated_text = create_element("bdi", *create_excerpt(str(value)))
                children.append(create_element("span", name, " ", isolated_text))
        return create_element("div.score", *children)

    def build_notes(self) -> list[str]:
        report = self._report
        left_plural, right_plural = report.left_noun.plural, report.right_noun.plural
        notes = []
        if len(self._pairs) < len(report.pairs):
            notes.append(
                f"Only {len(self._pairs):,} of the {len(report.pairs):,} {right_plural} are shown, "
                f"for {len(self._pair_count_by_left):,} of {report.pairs['left'].n_unique():,} "
                f"{left_plural}. The sample covers the whole range of scores, so rare scores are "
                "overrepresented. The histogram and the counts use the full result. For all rows, "
                "write the result to .csv or .xlsx."
            )
        if len(self._unmatched_indices) < len(report.unmatched_indices):
            notes.append(
                f"Of {len(report.unmatched_indices):,} {left_plural} with no {right_plural}, the "
                f"first {len(self._unmatched_indices)} are shown at the end."
            )
        notes += report.notes
        if self._left.omitted_columns:
            notes.append(describe_omitted_columns(self._left.omitted_columns))
        if self._right.omitted_columns not in ([], self._left.omitted_columns):
            notes.append(describe_omitted_columns(self._right.omitted_columns))
        if self._left.has_truncated_cells or self._right.has_truncated_cells:
            notes.append(
                f"Long cells are truncated to {MAX_EXCERPT_LENGTH} of their first "
                f"{MAX_CELL_LENGTH:,} characters, or to {_MAX_UNCOMPARED_LENGTH} in columns that "
                "were not compared."
            )
        if self._highlighter:
            notes.append(
                "Highlights show whole words that both rows contain, except the most common words. "
                "A score may also come from similar spelling or from a model."
            )
        return notes


class _RowRenderer:
    """Renders the displayed rows of one table, with the compared columns first."""

    def __init__(self, table: ReportTable, row_indices: Sequence[int]) -> None:
        self._table = table
        frame = table.frame
        field_by_column = {
            name: field for field, column_names in enumerate(table.fields) for name in column_names
        }
        column_names = [name for name in frame.columns if name not in table.vector_columns]
        column_names.sort(key=lambda name: name not in field_by_column)
        column_names = column_names[:_MAX_COLUMN_COUNT]
        self.omitted_columns = [name for name in frame.columns if name not in column_names]
        self._field_by_column = {
            name: field_by_column[name] for name in column_names if name in field_by_column
        }

        distinct_rows = pl.Series(list(dict.fromkeys(row_indices)), dtype=pl.Int64)
        self._position_by_row = {row: position for position, row in enumerate(distinct_rows)}
        displayed_frame = pl.DataFrame([frame[name].gather(distinct_rows) for name in column_names])
        self._cell_texts = extract_cell_texts(displayed_frame)

        self._image_paths: dict[str, pl.Series] = {}
        self._thumbnail_by_path: dict[str, str | None] = {}
        if table.contains_images:
            # The paths come from the frame, since NFC normalization may alter a file name.
            for name in self._field_by_column:
                paths = resolve_stored_paths(to_text_list(frame[name]), table.base_directory)
                self._image_paths[name] = pl.Series(paths, dtype=pl.String).gather(distinct_rows)
            displayed_paths = itertools.chain.from_iterable(self._image_paths.values())
            self._thumbnail_by_path = _create_thumbnails(filter(None, displayed_paths))

    @property
    def has_truncated_cells(self) -> bool:
        return any(
            len(text) > self._get_max_length(name)
            for name, texts in self._cell_texts.items()
            for text in texts
        )

    def _get_max_length(self, column_name: str) -> int:
        if column_name in self._field_by_column or not self._field_by_column:
            return MAX_EXCERPT_LENGTH
        return _MAX_UNCOMPARED_LENGTH

    def iter_compared_texts(self) -> Iterator[str]:
        for name in self._field_by_column:
            yield from self._cell_texts[name]

    def get_terms(self, row_index: int, highlighter: TermHighlighter | None) -> _TermsByField:
        terms: _TermsByField = {field: set() for field in self._field_by_column.values()}
        if highlighter:
            position = self._position_by_row[row_index]
            for name, field in self._field_by_column.items():
                terms[field] |= highlighter.get_terms(self._cell_texts[name][position])
        return terms

    def create_record(
        self, row_index: int, highlighter: TermHighlighter | None, shared_terms: _TermsByField
    ) -> Element:
        """Create the element for a row's non-empty cells, with `shared_terms` highlighted."""
        position = self._position_by_row[row_index]
        children, compared_cells, other_cells = [], [], []
        if self._table.row_label:
            label = create_element("dt", self._table.row_label)
            other_cells.append(create_element("div", label, create_element("dd", str(row_index))))
        for name, texts in self._cell_texts.items():
            text = texts[position]
            if not text.strip():
                continue
            is_compared = name in self._field_by_column
            terms = shared_terms.get(self._field_by_column[name]) if is_compared else None
            highlights = highlighter.find_spans(text, terms) if highlighter and terms else []
            excerpt = create_excerpt(text, highlights, self._get_max_length(name))
            cell = create_element(
                "div",
                create_element("dt", truncate_column_name(name), dir="auto"),
                create_element("dd", *excerpt, dir="auto"),
            )
            if name in self._image_paths:
                children.append(self._create_image(self._image_paths[name][position]))
                other_cells.append(cell)
            elif is_compared:
                compared_cells.append(cell)
            else:
                other_cells.append(cell)
        if compared_cells:
            children.append(create_element("dl.compared", *compared_cells))
        if other_cells:
            children.append(create_element("dl.others", *other_cells))
        return create_element("div.record", *children)

    def _create_image(self, path: str) -> Element:
        url = self._thumbnail_by_path[path]
        if url is None:
            return create_element("p.thumbnail", "Unreadable image")
        return create_element("img.thumbnail", src=url, alt="Thumbnail")


def _create_thumbnails(paths: Iterable[str]) -> dict[str, str | None]:
    """Return a JPEG data URL for each path, or None if the image cannot be read.

    A thumbnail has its EXIF orientation applied, and contains no metadata.
    """
    from costheta.encoders.image.decoding import ImageReadError, open_image

    def create_thumbnail(path: str) -> str | None:
        try:
            image = open_image(path, min_side_length=_THUMBNAIL_SIDE_LENGTH)
        except ImageReadError:
            return None
        image.thumbnail((_THUMBNAIL_SIDE_LENGTH, _THUMBNAIL_SIDE_LENGTH))
        buffer = io.BytesIO()
        image.save(buffer, "JPEG", quality=_THUMBNAIL_JPEG_QUALITY, optimize=True)
        return "data:image/jpeg;base64," + base64.b64encode(buffer.getvalue()).decode()

    distinct_paths = list(dict.fromkeys(paths))
    urls = threads.run_tasks(create_thumbnail, distinct_paths, threads.thread_count())
    return dict(zip(distinct_paths, urls, strict=True))


def write_table_page(
    table: pl.DataFrame, source_columns: list[str], summary: str, path: Path
) -> int:
    """Write `table` to `path`, and return the number of omitted rows.

    If there are too many columns, the last of `source_columns` are omitted first.
    """
    source_names = set(source_columns)
    prioritized_names = sorted(table.columns, key=lambda name: name in source_names)
    displayed_names = set(prioritized_names[:_MAX_TABLE_COLUMN_COUNT])
    frame = pl.DataFrame(
        [column.head(_MAX_TABLE_ROW_COUNT) for column in table if column.name in displayed_names]
    )
    cell_texts = extract_cell_texts(frame)

    notes = []
    if len(frame) < len(table):
        notes.append(
            f"These are the first {len(frame):,} of {len(table):,} rows. For all rows, write the "
            "result to .csv or .xlsx."
        )
    if omitted_names := [name for name in table.columns if name not in displayed_names]:
        notes.append(describe_omitted_columns(omitted_names))
    if any(len(text) > MAX_EXCERPT_LENGTH for texts in cell_texts.values() for text in texts):
        notes.append(f"Long cells are truncated to {MAX_EXCERPT_LENGTH} characters.")
    table_element = _create_table(cell_texts, frame.dtypes)
    container = create_element(
        "div.table-container", table_element, tabindex=0, role="region", aria_label="Results"
    )
    write_page(path, "Results", summary, notes, [container])
    return len(table) - len(frame)


def _create_table(cell_texts: dict[str, list[str]], dtypes: list[pl.DataType]) -> Element:
    class_suffixes = [".number" if dtype.is_numeric() else "" for dtype in dtypes]
    header_cells = [
        create_element("th" + suffix, truncate_column_name(name), scope="col", dir="auto")
        for suffix, name in zip(class_suffixes, cell_texts, strict=True)
    ]
    rows = []
    for row_texts in zip(*cell_texts.values(), strict=True):
        cells = [
            create_element("td" + suffix, *create_excerpt(text), dir="auto")
            for suffix, text in zip(class_suffixes, row_texts, strict=True)
        ]
        rows.append(create_element("tr", *cells))
    table_head = create_element("thead", create_element("tr", *header_cells))
    return create_element("table", table_head, create_element("tbody", *rows))
