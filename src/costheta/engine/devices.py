"""The accelerator that runs a search. Importing this module does not import PyTorch."""

from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    import torch

Tensor = Any

# Codes are padded to tiles of 128 rows, which would take gigabytes with more dimensions.
MAX_DIMENSION_COUNT = 1 << 20

MAX_UNCHECKED_BYTES = 1 << 26  # querying free memory takes longer than a search of this size
WORKSPACE_BYTES = 1 << 29


class Device(NamedTuple):
    torch_device: "torch.device"
    has_triton: bool  # if so, the device runs the whole search; otherwise only the screen

    def get_free_bytes(self) -> int:
        """Return the bytes that can be allocated now, including PyTorch's unused cache."""
        import torch

        device = self.torch_device
        if device.type != "cuda":
            return 1 << 32  # other devices share host memory, or do not report a memory size
        allocated_bytes = torch.cuda.memory_allocated(device)
        cached_bytes = torch.cuda.memory_reserved(device) - allocated_bytes
        free_bytes, total_bytes = torch.cuda.mem_get_info(device)
        limit_bytes = torch.cuda.get_per_process_memory_fraction(device) * total_bytes
        return int(min(free_bytes + cached_bytes, limit_bytes - allocated_bytes))

    def can_allocate(self, byte_count: int) -> bool:
        """Return whether `byte_count` bytes fit and leave enough workspace."""
        if byte_count < MAX_UNCHECKED_BYTES:
            return True
        return byte_count < 0.8 * self.get_free_bytes() - WORKSPACE_BYTES
