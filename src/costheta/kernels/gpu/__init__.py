"""Triton kernels. They exchange a pair as one int64 key, `query << 32 | row`.

A kernel appends to a list through a counter in device memory, and the next kernel reads that
counter, so the host does not synchronize between them. A count above the list's capacity means
that entries were lost. The next kernel then does nothing, and the host retries with fewer rows.
"""
