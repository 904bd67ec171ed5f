"""Open-set identification: the gallery label of each probe, or else "unknown"."""

from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from numpy.typing import ArrayLike

from costheta._logging import logger, package_logger
from costheta._typing import Array, ImageLike, ModelLike, SourceLike, SupportsFrame
from costheta.datasets.dataset import PATH_COLUMN, TEXT_COLUMN, Dataset
from costheta.datasets.fields import Field
from costheta.datasets.loading import LoadOptions, load_dataset
from costheta.datasets.selection import ColumnType, guess_columns, select_single_column
from costheta.encoders.base import EncodedColumn, Encoder, EncoderOptions
from costheta.encoders.faces.encoder import EncodedFaces, FaceEncoder
from costheta.encoders.faces.pipeline import FaceModel
from costheta.encoders.image.embedding import is_missing_image
from costheta.encoders.registry import check_kind, create_encoder
from costheta.encoders.vector import VectorEncoder
from costheta.engine.progress import ProgressCallback
from costheta.errors import ParameterError
from costheta.models.resolution import DEFAULT_IMAGE_MODEL
from costheta.tables.columns import append_source_columns, find_column, find_matching_columns
from costheta.tables.texts import to_text_list
from costheta.tasks.identify_threshold import Threshold, choose_threshold
from costheta.validation.checks import OnZero, check_dimension_counts, check_on_zero
from costheta.validation.parameters import validate_min_score
from costheta.vectors.search import Index

DEFAULT_FALSE_MATCH_RATE = 0.01

_DUPLICATE_MIN_SCORE = 0.999999
_MIN_MAIN_FACE_AREA_RATIO = 4
_LABEL_COLUMN_NAMES = ("label", "person", "identity", "class", "name")
_NO_LABEL = -1


@dataclass(frozen=True)
class Identified[Frame: SupportsFrame = pl.DataFrame]:
    """The result of `identify`.

    Attributes:
        table: A row for each probe or, with a face model, for each face: `probe`, `status`,
            `label`, `score`, `nearest` and `gallery_row`, followed by the probes' own columns.
        threshold: The threshold and its estimated error rates. It is `None` for a gallery with
            one label, from which no impostor scores can be estimated.
    """

    table: Frame
    threshold: Threshold | None


def identify[Frame: SupportsFrame = pl.DataFrame](
    gallery: SourceLike[SupportsFrame],
    probes: SourceLike[Frame] | ImageLike,
    *,
    labels: str | ArrayLike | None = None,
    on: str | None = None,
    false_match_rate: float | None = None,
    min_score: float | None = None,
    model: ModelLike | FaceModel | None = None,
    faces: bool = False,
    kind: str | None = None,
    on_zero: OnZero = "raise",
    encoding: str | None = None,
    progress: ProgressCallback | None = None,
) -> Identified[Frame]:
    """Give each probe the label of its most similar gallery item, if that reaches a threshold.

    The threshold is calibrated on the gallery, by leaving out one label at a time.

    Args:
        gallery: A directory with a subdirectory of images for each label, a table or `Collection`
            of vectors or of image paths, an array of vectors, or a list of images.
        probes: Any of those forms, or one image or vector.
        labels: The gallery's column of labels, or a label for each of its rows.
        on: The column of vectors or of paths, if a table has several.
        false_match_rate: The fraction of impostors that may receive a label. By default 0.01.
        min_score: A threshold to use instead of a calibrated one.
        model: For images: a hub name, a directory, a function from a list of images to an array,
            or a `FaceModel`. By default, facebook/dinov2-small.
        faces: Whether to detect, align and embed the faces in each image, with a face model.
        kind: What the cells are, unless they are vectors: "image" (the default) or "text".
        on_zero: Whether a zero vector raises, or counts as missing ("skip").
        encoding: The encoding of text files. By default it is detected.
        progress: Called periodically with the completed fraction.

    Returns:
        The `table` of results, and the `threshold`.

    Raises:
        ValueError: If the gallery has no usable labels, or if one label or identical items with
            different labels prevent calibration.

    Examples:
        >>> import costheta as ct
        >>> gallery = [[1, 0, 0], [0, 1, 0]]
        >>> result = ct.identify(gallery, [[9, 1, 0], [0, 0, 1]], labels=["a", "b"], min_score=0.9)
        >>> result.table["status", "label"].rows()
        [('known', 'a'), ('unknown', None)]
    """
    options = IdentifyOptions(
        labels=labels,
        on=on,
        false_match_rate=_resolve_false_match_rate(false_match_rate, min_score),
        min_score=min_score,
        model=model,
        faces=faces,
        kind=kind or "image",
        on_zero=on_zero,
    )
    check_on_zero(on_zero)
    check_kind(kind)
    load_options = LoadOptions(encoding, options.kind, lists_media=True)
    gallery_dataset = load_dataset(gallery, "the gallery", load_options)
    probe_dataset = load_dataset(probes, "the probes", load_options)
    return run_identify(gallery_dataset, probe_dataset, options, progress)


@dataclass(frozen=True)
class IdentifyOptions:
    """The options of `identify`."""

    labels: Any
    on: str | None
    false_match_rate: float
    min_score: float | None
    model: Any
    faces: bool
    kind: str
    on_zero: OnZero


class _Input(NamedTuple):
    """The gallery or the probes."""

    field: Field
    frame: pl.DataFrame  # the columns to carry into the result
    path_column: str | None

    @property
    def name(self) -> str:
        return self.field.dataset.name

    def describe_row(self, row_index: int) -> str:
        path = self.path_column and self.frame[self.path_column][int(row_index)]
        return path or f"row {row_index}"


class _Items(NamedTuple):
    """The encoded items of an input: one for each row or, with a face model, for each face."""

    column: EncodedColumn
    row_indices: Array
    boxes: Array | None
    missing_mask: Array  # for each row


def run_identify(
    gallery_dataset: Dataset,
    probe_dataset: Dataset,
    options: IdentifyOptions,
    on_progress: ProgressCallback | None,
) -> Identified[Any]:
    """Implement `identify`."""
    gallery, probes = _select_input(gallery_dataset, options), _select_input(probe_dataset, options)
    labels = _read_labels(gallery, options.labels)
    min_score = options.min_score
    _encode_labels(gallery, labels, ~_find_missing_cells(gallery), min_score)  # fails early
    gallery_items, probe_items = _encode_inputs([gallery, probes], options, on_progress)
    enrolled_mask = _compute_enrollment_mask(gallery, labels, gallery_items)
    item_labels = labels[gallery_items.row_indices]
    label_ids = _encode_labels(gallery, item_labels, enrolled_mask, min_score)
    gallery_vectors, probe_vectors = gallery_items.column.vectors, probe_items.column.vectors
    index = Index(gallery_vectors, copy=False, on_zero="skip")
    threshold = None
    if label_ids.max():
        threshold = choose_threshold(
            index, gallery_vectors, label_ids, options.false_match_rate, min_score
        )
        if min_score is None:
            label_count = label_ids.max() + 1
            _check_threshold(threshold, gallery, labels, gallery_items.row_indices, label_count)
        min_score = threshold.min_score

    schema = {"item": pl.Int64, "score": pl.Float64, "gallery_row": pl.Int64}
    best_matches = pl.DataFrame(schema=schema)
    if probe_items.column.valid_mask.any():
        check_dimension_counts(
            probes.name, probe_vectors.shape[1], gallery.name, gallery_vectors.shape[1]
        )
        hits = index.search(probe_vectors, k=1, where=label_ids != _NO_LABEL)
        hits = hits.where(probe_items.column.valid_mask[hits.left])
        gallery_rows = gallery_items.row_indices[hits.right]
        best_matches = pl.DataFrame([hits.left, hits.score, gallery_rows], schema)
    results = _build_result_table(best_matches, probe_items, labels, min_score)
    if gallery.path_column is not None:
        paths = gallery.frame[gallery.path_column].gather(results["gallery_row"])
        results = results.with_columns(gallery_path=paths)
    if probes.frame.width:
        results = append_source_columns(results, probes.frame[results["probe"]])
    return Identified(probe_dataset.to_native_frame(results), threshold)


def _resolve_false_match_rate(false_match_rate: float | None, min_score: float | None) -> float:
    if min_score is not None:
        validate_min_score(min_score)
    if false_match_rate is None:
        return DEFAULT_FALSE_MATCH_RATE
    if min_score is not None:
        raise ParameterError(
            "{false_match_rate} and {min_score} are mutually exclusive; got {rate!r} and "
            "{score!r}. Pass only one.",
            rate=false_match_rate,
            score=min_score,
        )
    if not isinstance(false_match_rate, Real) or not 0 < false_match_rate <= 1:
        raise ParameterError(
            "{false_match_rate} must be above 0 and at most 1, such as 0.01; got {value!r}.",
            value=false_match_rate,
        )
    return float(false_match_rate)


def _select_input(dataset: Dataset, options: IdentifyOptions) -> _Input:
    if dataset.has_columns and not len(dataset):
        raise ValueError(f"{dataset.name} has no rows.")
    priority: list[ColumnType] = ["vector", "image" if options.kind == "image" else "text"]
    on = options.on
    if on is not None and dataset.has_columns and find_matching_columns(dataset.schema_frame, on):
        column = select_single_column(dataset, on, priority)
    else:  # the gallery and the probes need not name their columns alike
        try:
            default_on = TEXT_COLUMN if dataset.layout == "documents" else None
            column = select_single_column(dataset, default_on, priority)
        except ValueError:
            if on is None:
                raise
            column = find_column(dataset.schema_frame, on)
    field = Field(dataset, [column])
    if dataset.is_vector_only:
        return _Input(field, pl.DataFrame(), None)
    if field.contains_vectors:
        other_columns = [cells for cells in dataset.frame if cells.name != column]
        return _Input(field, pl.DataFrame(other_columns), None)
    return _Input(field, dataset.frame, column if options.kind == "image" else None)


def _find_missing_cells(task_input: _Input) -> Array:
    """Return the mask of the rows that have no image or text. Vectors are checked when encoded."""
    field = task_input.field
    if field.contains_vectors:
        return np.zeros(len(field.dataset), np.bool_)
    cells = field.dataset.locate_images(field.get_texts())
    return np.fromiter(map(is_missing_image, cells), np.bool_, len(cells))


def _encode_inputs(
    inputs: list[_Input], options: IdentifyOptions, on_progress: ProgressCallback | None
) -> list[_Items]:
    cell_inputs = [task_input for task_input in inputs if not task_input.field.contains_vectors]
    has_model = options.model is not None or options.faces
    if not cell_inputs and has_model:
        raise ParameterError(
            "The gallery and the probes are vectors already. Omit {model} and {faces}."
        )
    if len(cell_inputs) == 1 and not has_model:
        raise ParameterError(
            "{name} contains {kind_name} cells, and the other input contains vectors. Pass the "
            "{model} that produced the vectors.",
            name=cell_inputs[0].name,
            kind_name=options.kind,
        )
    vector_encoder = VectorEncoder(
        EncoderOptions(on_zero="raise" if options.on_zero == "raise" else "skip")
    )
    vector_columns = [
        vector_encoder.encode_fields([task_input.field], None)[0]
        for task_input in inputs
        if task_input.field.contains_vectors
    ]
    cell_columns = []
    if cell_inputs:
        fields = [task_input.field for task_input in cell_inputs]
        cell_columns = _create_cell_encoder(options).encode_fields(fields, on_progress)
    all_items = []
    for task_input in inputs:
        column = (vector_columns if task_input.field.contains_vectors else cell_columns).pop(0)
        missing_mask = _find_missing_cells(task_input)
        if isinstance(column, EncodedFaces):
            all_items.append(_Items(column, column.row_indices, column.boxes, missing_mask))
        else:
            all_items.append(_Items(column, np.arange(len(missing_mask)), None, missing_mask))
    return all_items


def _create_cell_encoder(options: IdentifyOptions) -> Encoder:
    model = options.model
    if options.faces or isinstance(model, FaceModel):
        return FaceEncoder(EncoderOptions(model))
    if model is None and options.kind == "image":
        model = DEFAULT_IMAGE_MODEL
    return create_encoder(options.kind, EncoderOptions(model))


def _read_labels(gallery: _Input, labels: Any) -> pl.Series:
    """Return the label of each gallery row, or null where it has none."""
    dataset = gallery.field.dataset
    if labels is None and dataset.directory is not None:
        is_relative = dataset.layout == "documents"
        return _derive_labels(
            gallery.frame[PATH_COLUMN], Path() if is_relative else dataset.directory
        )
    if labels is None:
        labels = _guess_label_column(gallery)
    if isinstance(labels, str):
        cells = gallery.frame[find_column(gallery.frame, labels)]
    else:
        if hasattr(labels, "isna"):  # pandas has several missing values
            labels = labels.to_numpy(object, na_value=None)
        if hasattr(labels, "tolist"):
            labels = labels.tolist()
        if isinstance(labels, list | tuple):  # among strings, a NaN would become "NaN"
            labels = [None if label != label else label for label in labels]
        cells = pl.Series(labels, strict=False)
    if len(cells) != len(dataset):
        raise ParameterError(
            "{labels} has {count:,} labels for the {row_count:,} rows of {name}. "
            "Pass one for each.",
            count=len(cells),
            row_count=len(dataset),
            name=gallery.name,
        )
    if cells.dtype.is_nested() or cells.dtype == pl.Object:
        raise ParameterError(
            "{labels} has dtype {dtype}. Pass strings or numbers.", dtype=cells.dtype
        )
    return cells


def _guess_label_column(gallery: _Input) -> str:
    other_columns = [name for name in gallery.frame.columns if name not in gallery.field.columns]
    if not other_columns:
        raise ValueError(
            f"{gallery.name} has no labels. Pass a directory with a subdirectory for each label, "
            "a table with a column of labels or, in Python, a list as labels."
        )
    named_columns = guess_columns(gallery.frame, [[name] for name in _LABEL_COLUMN_NAMES])
    if not named_columns and len(other_columns) > 1:
        raise ParameterError(
            "It is not clear which column has the labels. Pass one of {columns} as {labels}.",
            columns=other_columns,
        )
    return (named_columns or other_columns)[0]


def _derive_labels(paths: pl.Series, directory: Path) -> pl.Series:
    """Return each file's top-level subdirectory or, if there are none, its own stem."""
    all_parts = [Path(path).relative_to(directory).parts for path in paths]
    if all(len(parts) == 1 for parts in all_parts):
        return pl.Series([Path(parts[0]).stem for parts in all_parts])
    return pl.Series([parts[0] if len(parts) > 1 else None for parts in all_parts])


def _normalize_labels(labels: pl.Series) -> pl.Series:
    """Return `labels` as text that ignores case, surrounding whitespace and a final period."""
    texts = pl.Series(to_text_list(labels), dtype=pl.String)
    texts = texts.str.normalize("NFKC").str.to_lowercase().str.strip_chars()
    return texts.str.replace(r"(\w)\.$", "$1").replace("", None)


def _encode_labels(
    gallery: _Input, labels: pl.Series, valid_mask: Array, min_score: float | None
) -> Array:
    """Return an id from 0 for each item's label, or `_NO_LABEL` for an excluded item."""
    keys = _normalize_labels(labels).set(pl.Series(~valid_mask), None)
    label_ids = keys.rank("dense").cast(pl.Int64).fill_null(0).to_numpy() - 1
    if label_ids.max(initial=_NO_LABEL) == _NO_LABEL:
        reason = "Every label is missing" if valid_mask.any() else "No row is usable"
        raise ValueError(f"{reason} in {gallery.name}. Pass labelled images or vectors.")
    if label_ids.max() == 0 and min_score is None:
        raise ParameterError(
            "The only label in {name} is {value!r}, so impostor scores cannot be estimated. Add "
            "other labels, or pass {min_score}.",
            name=gallery.name,
            value=labels.filter(label_ids == 0)[0],
        )
    return label_ids


def _compute_enrollment_mask(gallery: _Input, labels: pl.Series, items: _Items) -> Array:
    """Return the mask of the items that represent their labels, and log each exclusion."""
    enrolled_mask = items.column.valid_mask.copy()
    if items.boxes is not None:
        # An image's largest face comes first. It is enrolled only if it dominates the others.
        areas = (items.boxes[:, 2:] - items.boxes[:, :2]).prod(axis=1)
        is_later_face = np.diff(items.row_indices, prepend=-1) == 0
        is_ambiguous = is_later_face[1:] & (areas[:-1] < _MIN_MAIN_FACE_AREA_RATIO * areas[1:])
        enrolled_mask[is_later_face] = False
        enrolled_mask[:-1][is_ambiguous] = False
        face_counts = np.bincount(items.row_indices, minlength=len(items.missing_mask))
        accounted_rows = [*items.row_indices[enrolled_mask], *items.column.unreadable_rows]
        for row in np.setdiff1d(np.flatnonzero(~items.missing_mask), accounted_rows):
            reason = f"{face_counts[row]} faces. Crop it to one" if face_counts[row] else "no face"
            location = gallery.describe_row(row)
            logger.warning("Excluded %s from the gallery: it shows %s.", location, reason)
    keys = _normalize_labels(labels)
    if keys.has_nulls():
        logger.warning(
            "Excluded from the gallery because the label is missing: %s%s.",
            gallery.describe_row(keys.is_null().arg_true()[0]),
            f", and {keys.null_count() - 1:,} more" if keys.null_count() > 1 else "",
        )
    is_enrolled = keys.is_in(keys.gather(items.row_indices[enrolled_mask]).implode())
    if unenrolled_labels := to_text_list(labels.filter(~is_enrolled).unique(maintain_order=True)):
        logger.warning("The gallery has nothing usable for %.200s.", ", ".join(unenrolled_labels))
    return enrolled_mask


def _check_threshold(
    threshold: Threshold, gallery: _Input, labels: pl.Series, row_indices: Array, label_count: int
) -> None:
    if threshold.min_score >= _DUPLICATE_MIN_SCORE:
        first, second = (
            f"{gallery.describe_row(row)} ({labels[int(row)]})"
            for row in row_indices[list(threshold.closest)]
        )
        raise ParameterError(
            "In the gallery, {first} and {second} are identical but labelled differently, so no "
            "threshold separates the labels. Correct the labels, or pass {min_score}.",
            first=first,
            second=second,
        )
    if threshold.false_match_rate < threshold.lowest_measurable:
        package_logger.warning(  # the command may truncate the other logger's records
            "A gallery of %d labels is too small to confirm a false-match rate of %.3g%%: it can "
            "measure none below %.3g%%. The threshold is extrapolated.",
            label_count,
            100 * threshold.false_match_rate,
            float(f"{100 * threshold.lowest_measurable:.2g}"),
        )


def _build_result_table(
    best_matches: pl.DataFrame, items: _Items, labels: pl.Series, min_score: float | None
) -> pl.DataFrame:
    """Return a row for each item that has a best match, and for each probe without such an item."""
    best_matches = best_matches.with_columns(
        probe=items.row_indices[best_matches["item"].to_numpy()]
    )
    probes = pl.DataFrame({"is_missing": items.missing_mask}).with_columns(
        probe=np.arange(len(items.missing_mask))
    )
    rows = probes.join(best_matches, "probe", "left", maintain_order="left_right")
    nearest_labels = labels.gather(rows["gallery_row"])
    is_accepted = pl.col("score") >= min_score
    status = (
        pl.when(is_accepted)
        .then(pl.lit("known"))
        .when(~is_accepted)
        .then(pl.lit("unknown"))
        .when(pl.col("probe").is_in(list(items.column.unreadable_rows)))
        .then(pl.lit("unreadable"))
        .when(pl.col("is_missing") | (items.boxes is None))
        .then(pl.lit("blank"))
        .otherwise(pl.lit("no face"))
    )
    results = rows.select(
        "probe",
        status.alias("status"),
        pl.when(is_accepted).then(nearest_labels).alias("label"),
        "score",
        nearest_labels.alias("nearest"),
        "gallery_row",
    )
    if items.boxes is None:
        return results
    boxes = pl.DataFrame(items.boxes, ["left", "top", "right", "bottom"], orient="row")
    return results.hstack([coordinates.gather(rows["item"]) for coordinates in boxes])
