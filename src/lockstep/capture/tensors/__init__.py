"""The part of capture that knows about torch. Importing the modules fills the registry."""

from lockstep.capture.tensors import (  # noqa: F401
    autograd,
    counts,
    data,
    distributed,
    first_step,
    library,
    modes,
    operations,
    shards,
    sizes,
)
from lockstep.capture.tensors.recording import TensorRecording as TensorRecording
