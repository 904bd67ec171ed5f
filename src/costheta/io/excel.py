"""Reader and writer for Excel workbooks. Text never becomes a formula, and nothing is truncated."""

import datetime
import functools
import io
import math
import tempfile
from collections.abc import Callable
from typing import IO, TYPE_CHECKING

import polars as pl

from costheta._logging import logger
from costheta.io import headers

# Reading and writing each import only their own library, to keep the command's startup short.
if TYPE_CHECKING:
    from fastexcel import ExcelReader, ExcelSheet
    from xlsxwriter.workbook import Workbook
    from xlsxwriter.worksheet import Worksheet

_MAX_EXACT_INTEGER = 2**53  # in float64
_TIME_ONLY_DATE = datetime.date(1899, 12, 31)  # the date of a cell that has only a time

_MAX_ROW_COUNT = 1_048_575  # below the header
_MAX_COLUMN_COUNT = 16_384
_MAX_CELL_LENGTH = 32_767
_MAX_SIGNIFICANT_DIGITS = 15
_MIN_DATE = datetime.date(1900, 3, 1)  # Excel treats 1900 as a leap year
_DATE_FORMATS: dict[type[pl.DataType], str] = {
    pl.Date: "yyyy-mm-dd",
    pl.Datetime: "yyyy-mm-dd hh:mm:ss",
}


def read_workbook(data: bytes, name: str) -> pl.DataFrame:
    """Read the data sheet of the workbook `name`. A column of mixed types becomes text."""
    import fastexcel

    try:
        workbook = fastexcel.read_excel(data)
        sheet = _find_data_sheet(workbook, name)
        text_frame = sheet.to_polars()
        sample_rows = text_frame.head(headers.SAMPLE_ROW_COUNT).rows()
        header_index = headers.find_header_index(sample_rows)
        text_body = text_frame[header_index + 1 :]
        load_body = functools.partial(
            workbook.load_sheet,
            sheet.name,
            header_row=None,
            skip_rows=header_index + 1,
            schema_sample_rows=None,
        )
        nonempty_columns = [column for column in text_body if column.count()]
        typed_columns = _load_typed_columns(load_body, nonempty_columns)
    except fastexcel.FastExcelError as error:
        reason = str(error).partition("\n")[0]
        raise ValueError(
            f"{name} cannot be read as a workbook ({reason}). Save it again, without a password."
        ) from None
    if len(workbook.sheet_names) > 1:
        logger.info("Read only the sheet %r of %s.", sheet.name, name)
    headers.log_skipped_rows(sample_rows[:header_index], name)
    columns = [
        _select_lossless_column(typed_columns.get(texts.name, texts), texts) for texts in text_body
    ]
    return headers.apply_header(pl.DataFrame(columns), sample_rows[header_index])


def _find_data_sheet(workbook: "ExcelReader", name: str) -> "ExcelSheet":
    """Return the first visible sheet with several rows and columns, or else the longest one."""
    one_dimensional_sheets = []
    for sheet_name in workbook.sheet_names:
        sheet = workbook.load_sheet(sheet_name, header_row=None, skip_rows=0, dtypes="string")
        if sheet.visible == "visible" and sheet.height and sheet.width:
            if sheet.height > 1 and sheet.width > 1:
                return sheet
            one_dimensional_sheets.append(sheet)
    if not one_dimensional_sheets:
        raise ValueError(f"{name} is empty.")
    return max(one_dimensional_sheets, key=lambda sheet: sheet.height)


def _load_typed_columns(
    load_body: Callable[..., "ExcelSheet"], text_columns: list[pl.Series]
) -> dict[str, pl.Series]:
    """Load `text_columns` again, with inferred dtypes.

    Inference fails on a column that mixes durations with other types. The error does not name the
    column, so it is found by bisection.
    """
    from fastexcel import UnsupportedColumnTypeCombinationError

    names = [column.name for column in text_columns]
    try:
        return load_body(use_columns=names).to_polars().to_dict() if names else {}
    except UnsupportedColumnTypeCombinationError:
        if len(text_columns) > 1:
            even_columns = _load_typed_columns(load_body, text_columns[::2])
            return even_columns | _load_typed_columns(load_body, text_columns[1::2])
    (texts,) = text_columns
    durations = load_body(use_columns=names, dtypes="duration").to_polars().to_series()
    total_seconds = durations.dt.total_seconds().fill_null(0)
    formatted = pl.Series([_format_duration(seconds) for seconds in total_seconds])
    # The text form of a duration is a date near Excel's epoch.
    duration_mask = durations.is_not_null() & texts.str.contains("^(1899|190.)-")
    return {texts.name: formatted.zip_with(duration_mask, texts).alias(texts.name)}


def _format_duration(seconds: int) -> str:
    return f"{seconds // 3600}:{seconds // 60 % 60:02}:{seconds % 60:02}"


def _select_lossless_column(values: pl.Series, texts: pl.Series) -> pl.Series:
    """Return `values` in their narrowest dtype, or `texts` if a cell such as NA would be lost."""
    if values.dtype.is_float():
        if texts.cast(pl.Float64, strict=False).null_count() > texts.null_count():
            return texts
        if ((values == values.round()) & (values.abs() <= _MAX_EXACT_INTEGER)).all():
            values = values.cast(pl.Int64)
    elif values.dtype == pl.Datetime and (values.dt.date() == _TIME_ONLY_DATE).all():
        values = values.dt.time()
    elif values.dtype == pl.Datetime and (values == values.dt.truncate("1d")).all():
        values = values.dt.date()
    is_lossy = values.dtype == pl.Null or values.null_count() > texts.null_count()
    return texts if is_lossy else values


def write_workbook(table: pl.DataFrame, file: IO[bytes]) -> None:
    """Write `table`, which has no nested column. Cell types follow the dtype, not the contents."""
    import xlsxwriter

    # Polars treats a name such as ^a$ as a regex.
    columns = [_to_excel_dtype(column.alias("")).alias(column.name) for column in table]
    _check_limits(columns, len(table))
    archive = io.BytesIO()
    with tempfile.TemporaryDirectory() as temporary_directory:
        options = {"constant_memory": True, "tmpdir": temporary_directory, "use_zip64": True}
        workbook = xlsxwriter.Workbook(archive, options)
        sheet = workbook.add_worksheet()
        header_format = workbook.add_format({"bold": True})
        sheet.freeze_panes(1, 0)
        for column_index, column in enumerate(columns):
            sheet.write_string(0, column_index, column.name, header_format)
            sheet.set_column(column_index, column_index, _compute_column_width(column))
        writers = [_create_cell_writer(workbook, sheet, column.dtype) for column in columns]
        for row_index, row in enumerate(pl.DataFrame(columns).iter_rows(), 1):
            for column_index, value in enumerate(row):
                if value is not None:
                    writers[column_index](row_index, column_index, value)
        workbook.close()
    file.write(archive.getbuffer())


def _create_cell_writer(
    workbook: "Workbook", sheet: "Worksheet", dtype: pl.DataType
) -> Callable[..., object]:
    """Return a function of (row index, column index, value)."""
    if dtype.base_type() in _DATE_FORMATS:
        date_format = workbook.add_format({"num_format": _DATE_FORMATS[dtype.base_type()]})
        return lambda row, column, value: sheet.write_datetime(row, column, value, date_format)

    def write_number(row_index: int, column_index: int, value: float) -> None:
        if math.isfinite(value):
            sheet.write_number(row_index, column_index, value)
        else:
            sheet.write_string(row_index, column_index, str(value))

    if dtype.is_numeric():
        return write_number
    return sheet.write_boolean if dtype == pl.Boolean else sheet.write_string


def _to_excel_dtype(column: pl.Series) -> pl.Series:
    """Return `column`, converted to text unless an Excel type represents all of it exactly."""
    dtype = column.dtype
    if dtype in (pl.Boolean, pl.String, pl.Float64):
        return column
    if dtype.is_float():  # through text, so that a float32 0.1 does not become 0.100000001
        return column.cast(pl.String).cast(pl.Float64)
    if dtype.is_numeric():
        digit_counts = column.cast(pl.String).str.replace_all(r"\.?0*$|\D", "").str.len_bytes()
        exact_mask = digit_counts <= _MAX_SIGNIFICANT_DIGITS
        exact_mask &= column.cast(pl.Float64).abs() < 10.0**_MAX_SIGNIFICANT_DIGITS
    elif dtype.base_type() in _DATE_FORMATS and not getattr(dtype, "time_zone", None):
        exact_mask = column.cast(pl.Date).is_between(_MIN_DATE, datetime.date.max)
        if dtype == pl.Datetime:
            exact_mask &= column == column.dt.truncate("1ms")
    else:
        return column.dt.to_string() if dtype.is_temporal() else column.cast(pl.String)
    return column if exact_mask.all() else column.cast(pl.String)


def _check_limits(columns: list[pl.Series], row_count: int) -> None:
    remedy = "Write a .csv or .parquet file instead."
    if row_count > _MAX_ROW_COUNT or len(columns) > _MAX_COLUMN_COUNT:
        raise ValueError(
            f"The result has {row_count:,} rows and {len(columns):,} columns, but a worksheet is "
            f"limited to {_MAX_ROW_COUNT:,} rows and {_MAX_COLUMN_COUNT:,} columns. {remedy}"
        )
    for column in columns:
        texts = pl.Series([column.name]).append(column.cast(pl.String))
        # Excel counts UTF-16 code units, so a character outside the BMP counts twice.
        lengths = texts.str.len_chars() + texts.str.count_matches("[\U00010000-\U0010ffff]")
        oversized_rows = (lengths > _MAX_CELL_LENGTH).arg_true()
        if len(oversized_rows):
            row_index = oversized_rows[0]
            raise ValueError(
                f"Column {column.name[:60]!r} has {lengths[row_index]:,} characters in row "
                f"{row_index + 1} of the sheet, but a cell is limited to {_MAX_CELL_LENGTH:,}. "
                f"{remedy}"
            )


def _compute_column_width(column: pl.Series) -> int:
    texts = [column.name, *column.alias("").head(100).cast(pl.String).drop_nulls()]
    return min(max(map(len, texts)), 60) + 2
