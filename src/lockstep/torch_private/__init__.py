"""Every private PyTorch name that Lockstep uses, so that a new PyTorch release is one package's work.

Importing this fails if PyTorch lacks one of them, and `startup` then leaves everything to eager.
"""

# ruff: noqa: F403

from lockstep.torch_private.autograd import *
from lockstep.torch_private.distributed import *
from lockstep.torch_private.dynamo import *
from lockstep.torch_private.fake import *
from lockstep.torch_private.modules import *
from lockstep.torch_private.operators import *
from lockstep.torch_private.optimizers import *
from lockstep.torch_private.settings import *
from lockstep.torch_private.tensors import *
from lockstep.torch_private.transforms import *
