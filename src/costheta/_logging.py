"""The two documented loggers."""

import logging

# How input was interpreted. The command prints these records after its result.
logger = logging.getLogger("costheta.tables")
# Warnings that must appear immediately, such as the reason for a delay.
package_logger = logging.getLogger("costheta")
