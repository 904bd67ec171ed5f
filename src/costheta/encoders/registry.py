"""The registry of encoders. Its keys are the values of every task's `kind` parameter."""

# An encoder's libraries are imported only when a task needs it.
__lazy_modules__ = ["costheta.encoders.image.embedding", "costheta.encoders.text.encoders"]

from collections.abc import Callable

from costheta.encoders.base import Encoder, EncoderOptions
from costheta.encoders.image.embedding import ImageEncoder
from costheta.encoders.text.encoders import create_text_encoder
from costheta.errors import ParameterError

# Each lambda defers the import of what it calls.
ENCODERS: dict[str, Callable[[EncoderOptions], Encoder]] = {
    "text": lambda options: create_text_encoder(options),
    "image": lambda options: ImageEncoder(options),
}


def check_kind(kind: str | None) -> None:
    """Raise `ParameterError` unless `kind` is `None` or names an encoder."""
    if kind is not None and kind not in list(ENCODERS):
        choices = " or ".join(f'"{name}"' for name in ENCODERS)
        raise ParameterError(
            "{kind} must be {choices}; got {value!r}.", choices=choices, value=kind
        )


def create_encoder(kind: str, options: EncoderOptions) -> Encoder:
    """Return the encoder that `kind` names. A model is resolved, but not yet loaded."""
    check_kind(kind)
    return ENCODERS[kind](options)
